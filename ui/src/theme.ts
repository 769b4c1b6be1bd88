import { Store } from "./store";

const system = matchMedia("(prefers-color-scheme: dark)");
const chosen = (): boolean =>
  (localStorage.getItem("theme") ?? (system.matches ? "dark" : "light")) === "dark";

/** It follows the system, unless the user has chosen otherwise. */
export const isDark = new Store(false);

function apply(): void {
  document.documentElement.dataset.theme = chosen() ? "dark" : "light";
  isDark.set(chosen());
}

export function switchTheme(): void {
  if (isDark.value !== system.matches) localStorage.removeItem("theme");
  else localStorage.setItem("theme", isDark.value ? "light" : "dark");
  apply();
}

/** One of the style sheet's colours, for what is drawn on a canvas. */
export const colour = (name: string): string =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

system.addEventListener("change", apply);
apply();
