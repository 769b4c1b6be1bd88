import type { Labels, Shape } from "./types";

export function bytes(count: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${number(count / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** With that many digits, or more if they are before the point. */
export function number(value: number, digits = 4): string {
  return Math.abs(value) >= 10 ** digits
    ? Math.round(value).toString()
    : `${Number(value.toPrecision(digits))}`;
}

export function age(time: string): string {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} d`;
}

export const titleOf = ({ id, name }: { id: string; name?: string | null }): string =>
  name ?? id.slice(0, 12);

export const shapeOf = ({ cpus, memory_bytes }: Shape): string => `${cpus} vCPU, ${bytes(memory_bytes)}`;

export const pairsOf = (labels: Labels): string[] =>
  Object.entries(labels).map(([name, value]) => `${name}=${value}`);

export const counted = (count: number, thing: string, things = `${thing}s`): string =>
  `${count.toLocaleString("en")} ${count === 1 ? thing : things}`;

/** Whether every word of the filter is in one of the texts. */
export function matches(filter: string, texts: (string | null)[]): boolean {
  const all = texts.join("\n").toLowerCase();
  return filter
    .toLowerCase()
    .split(/\s+/)
    .every((word) => all.includes(word));
}
