// Requests to the daemon. The key is in this tab's own storage and never in a cookie, so no other site can use it.

import { Store } from "./store";

export const PREFIX = "/forkling/v1";

export interface Session {
  key: string;
  project?: string;
}

export const session = new Store<Session | null>(JSON.parse(sessionStorage.getItem("session") ?? "null"));
session.listen((value) => sessionStorage.setItem("session", JSON.stringify(value)));
/** Why the user has to sign in, if that is news to them. */
export const signInNote = new Store("");
export const isOffline = new Store(false);

export class Refusal extends Error {
  constructor(
    message: string,
    public kind = "failed",
  ) {
    super(message);
  }
}

export async function call<T>(
  method: string,
  path: string,
  body?: unknown,
  signal?: AbortSignal,
): Promise<T> {
  const used = session.value;
  const headers: Record<string, string> = used ? { "X-API-Key": used.key } : {};
  if (used?.project) headers["Forkling-Project"] = used.project;
  let response: Response;
  let answer: T & { message: string; kind: string };
  try {
    response = await fetch(PREFIX + path, { method, headers, body: JSON.stringify(body), signal });
    answer = await response.json();
  } catch (error) {
    if (signal?.aborted) throw error;
    isOffline.set(true);
    throw new Refusal("The daemon does not answer.", "offline");
  }
  if (isOffline.value) isOffline.set(false);
  if (response.status === 401 && used && session.value === used) {
    signInNote.set("That key is wrong, or was revoked.");
    session.set(null);
  }
  if (!response.ok) throw new Refusal(answer.message, answer.kind);
  return answer;
}

export const get = <T>(path: string, signal?: AbortSignal): Promise<T> =>
  call("GET", path, undefined, signal);

/** The route of a sandbox. Most also take a checkpoint. */
export const at = (id: string, rest = ""): string => `/sandboxes/${encodeURIComponent(id)}${rest}`;

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));
