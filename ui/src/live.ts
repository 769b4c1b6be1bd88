// Keeps what the page shows up to date, by following the project's events.

import { useEffect, useRef, useState } from "preact/hooks";
import { get, isOffline, messageOf } from "./api";
import { Store } from "./store";
import type { Event } from "./types";

/** The latest ones, oldest first. It is also set whenever anything may have changed. */
export const events = new Store<Event[] | null>(null);

export const refresh = (): void => events.set(events.value);

export const sleep = (ms: number): Promise<void> => new Promise((done) => setTimeout(done, ms));

export async function followEvents(signal: AbortSignal): Promise<void> {
  events.set(null);
  while (!signal.aborted) {
    try {
      const latest = await get<Event[]>("/events?limit=50", signal);
      events.set(latest);
      await get(`/events?limit=1&wait_ms=25000&after=${latest.at(-1)?.sequence ?? 0}`, signal);
      await sleep(250);
    } catch {
      await sleep(1000);
    }
  }
}

export interface Loaded<T> {
  /** It stays through a later failure. */
  data?: T;
  error?: string;
  retry(): void;
}

interface Pace {
  /** Whether an event has it loaded again. */
  live?: boolean;
  everyMs?: number;
}

/** Loads something anew whenever `key` changes. Reloads take at most a quarter of the time, and none in a hidden tab. */
export function useLoad<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  { live = true, everyMs }: Pace = {},
): Loaded<T> {
  const [state, setState] = useState<{ key: string; data?: T; error?: string }>({ key });
  const latest = useRef({ load, wake: () => {} });
  latest.current.load = load;

  useEffect(() => {
    const stop = new AbortController();
    let [isStale, isBusy, hasFailed] = [false, false, false];
    const wake = async (): Promise<void> => {
      isStale = true;
      while (isStale && !isBusy && !stop.signal.aborted && !document.hidden) {
        [isStale, isBusy] = [false, true];
        const began = performance.now();
        try {
          const data = await latest.current.load(stop.signal);
          hasFailed = false;
          if (!stop.signal.aborted) setState({ key, data });
        } catch (error) {
          hasFailed = true;
          if (stop.signal.aborted) return;
          setState((old) => ({ key, data: old.key === key ? old.data : undefined, error: messageOf(error) }));
        }
        await sleep(Math.min(Math.max(200, 3 * (performance.now() - began)), live ? 5000 : 200));
        isBusy = false;
      }
    };
    latest.current.wake = wake;
    const timer = everyMs && setInterval(wake, everyMs);
    const stops = [
      events.listen(() => live && wake()),
      isOffline.listen((offline) => !offline && hasFailed && wake()),
    ];
    document.addEventListener("visibilitychange", () => isStale && wake(), { signal: stop.signal });
    wake();
    return () => {
      stop.abort();
      clearInterval(timer);
      for (const each of stops) each();
    };
  }, [key, live, everyMs]);

  return { ...(state.key === key ? state : {}), retry: () => latest.current.wake() };
}
