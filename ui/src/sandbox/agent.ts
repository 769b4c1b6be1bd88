// One conversation with a guest's agent, in the frames of docs/agent.md. Nothing in them is trusted.

import { at, get, PREFIX, Refusal, session } from "../api";
import type { Sandbox } from "../types";

export const [MESSAGE, STDOUT, STDERR, DATA, END] = [0, 1, 2, 3, 4];
const HEAD = 5;
const MAX_PAYLOAD = 4 << 20;
/** A page cannot slow a WebSocket down, so a guest that talks faster than it is read is cut off. */
const MAX_UNREAD = 64 << 20;
const CHUNK = 64 << 10;
export const ROOT = "0";

export type Message = { type?: string } & Record<string, unknown>;
export type Bytes = Uint8Array<ArrayBuffer>;

export interface Frame {
  kind: number;
  payload: Bytes;
  message: Message;
}

const ended = (): Refusal =>
  new Refusal("The connection to the guest ended: it was paused, removed or stopped.", "cut");

export class Conversation {
  private unread: Bytes[] = [];
  private length = 0;
  private wake = (): void => {};

  private constructor(private socket: WebSocket) {
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }: MessageEvent<ArrayBuffer>) => {
      this.unread.push(new Uint8Array(data));
      this.length += data.byteLength;
      if (this.length > MAX_UNREAD) this.close();
      this.wake();
    };
    socket.onclose = () => this.wake();
  }

  static async open(sandbox: string, request: Message, signal?: AbortSignal): Promise<Conversation> {
    // A connection would wake a sandbox that sleeps.
    if ((await get<Sandbox>(at(sandbox), signal)).state !== "running") throw ended();
    const { key = "", project } = session.value ?? {};
    const encoded = btoa(key).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    const protocols = ["forkling", `key.${encoded}`, ...(project ? [`project.${project}`] : [])];
    const address = location.origin.replace("http", "ws") + PREFIX + at(sandbox, "/agent/websocket");
    const conversation = new Conversation(new WebSocket(address, protocols));
    signal?.addEventListener("abort", () => conversation.close());
    await new Promise((resolve, reject) => {
      conversation.socket.onopen = resolve;
      conversation.socket.onerror = () =>
        reject(new Refusal("The daemon refused a connection to the guest.", "cut"));
    });
    conversation.say({ version: 2, request });
    return conversation;
  }

  close(): void {
    this.socket.close();
    this.wake();
  }

  send(kind: number, payload: Uint8Array = new Uint8Array()): void {
    if (payload.length > MAX_PAYLOAD) throw new Refusal("That is over the limit of 4 MiB.");
    const frame = new Uint8Array(HEAD + payload.length);
    frame[0] = kind;
    new DataView(frame.buffer).setUint32(1, payload.length, true);
    frame.set(payload, HEAD);
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(frame);
  }

  say(message: Message): void {
    this.send(MESSAGE, new TextEncoder().encode(JSON.stringify(message)));
  }

  write(data: Uint8Array): void {
    for (let start = 0; start < data.length; start += CHUNK)
      this.send(DATA, data.subarray(start, start + CHUNK));
  }

  private async read(count: number): Promise<Bytes> {
    while (this.length < count) {
      if (this.socket.readyState !== WebSocket.OPEN) throw ended();
      await new Promise<void>((resolve) => {
        this.wake = resolve;
      });
    }
    const bytes = new Uint8Array(count);
    for (let filled = 0; filled < count; ) {
      const first = this.unread.shift() ?? new Uint8Array();
      const part = first.subarray(0, count - filled);
      bytes.set(part, filled);
      filled += part.length;
      if (part.length < first.length) this.unread.unshift(first.subarray(part.length));
    }
    this.length -= count;
    return bytes;
  }

  /** A failure is thrown. */
  async frame(): Promise<Frame> {
    const head = new DataView((await this.read(HEAD)).buffer);
    const [kind, length] = [head.getUint8(0), head.getUint32(1, true)];
    if (length > MAX_PAYLOAD) throw new Refusal("The guest's answer makes no sense.");
    const payload = await this.read(length);
    const message: Message = kind === MESSAGE ? { ...JSON.parse(new TextDecoder().decode(payload)) } : {};
    if (message.type === "failed") throw new Refusal(String(message.message), String(message.kind));
    return { kind, payload, message };
  }

  async reply(...types: string[]): Promise<Message> {
    for (;;) {
      const { message } = await this.frame();
      if (types.includes(message.type ?? "")) return message;
    }
  }
}

export async function converse<T>(
  sandbox: string,
  request: Message,
  talk: (conversation: Conversation) => Promise<T>,
  signal?: AbortSignal,
): Promise<T> {
  const conversation = await Conversation.open(sandbox, request, signal);
  try {
    return await talk(conversation);
  } finally {
    conversation.close();
  }
}

export const perform = (sandbox: string, request: Message): Promise<Message> =>
  converse(sandbox, request, (conversation) => conversation.reply("done"));

const MOST_ENTRIES = 100_000;

/** The replies of one type, up to `done`. */
export function list(
  sandbox: string,
  request: Message,
  type: string,
  signal: AbortSignal,
): Promise<Message[]> {
  const gather = async (conversation: Conversation): Promise<Message[]> => {
    const all = [];
    for (
      let reply = await conversation.reply(type, "done");
      reply.type === type;
      reply = await conversation.reply(type, "done")
    ) {
      if (all.push(reply) > MOST_ENTRIES) throw new Refusal("There are too many entries to list.");
    }
    return all;
  };
  return converse(sandbox, request, gather, signal);
}
