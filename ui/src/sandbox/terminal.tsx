// A login shell. It lives in the guest, so it is found again after a reload, a pause or a lost connection.

import "@xterm/xterm/css/xterm.css";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { useEffect, useRef, useState } from "preact/hooks";
import { messageOf, Refusal } from "../api";
import { sleep } from "../live";
import { Conversation, type Message, perform, ROOT, STDERR, STDOUT } from "./agent";

/** Each tab has a shell of its own in each sandbox. */
function ownTag(sandbox: string): string {
  const tag = sessionStorage.getItem(`terminal-${sandbox}`) ?? `page-${Math.random().toString(36).slice(2)}`;
  sessionStorage.setItem(`terminal-${sandbox}`, tag);
  return tag;
}

const sizeOf = ({ rows, cols }: Terminal): Message => ({ rows, columns: cols });

async function join(
  sandbox: string,
  request: Message,
  signal: AbortSignal,
): Promise<[Conversation, Message]> {
  const conversation = await Conversation.open(sandbox, { type: "job", ...request }, signal);
  return [conversation, await conversation.reply("joined")];
}

/** Shows the shell until it exits. */
async function attach(
  sandbox: string,
  terminal: Terminal,
  signal: AbortSignal,
  onReady: () => void,
): Promise<void> {
  const job = { tag: ownTag(sandbox) };
  const command = { user: ROOT, stdin: true, terminal: sizeOf(terminal) };
  const isFresh = terminal.buffer.active.cursorX === 0 && terminal.buffer.active.cursorY === 0;
  let wasRunning = true;
  const [output, joined] = await join(sandbox, { action: "follow", job }, signal).catch((error) => {
    if (!(error instanceof Refusal && error.kind === "not_found")) throw error;
    wasRunning = false;
    return join(sandbox, { action: "start", command, base_env: {}, ...job }, signal);
  });
  const resize = (): void => {
    perform(sandbox, { type: "job", action: "resize", job, size: sizeOf(terminal) }).catch(() => {});
  };
  const listeners = [terminal.onResize(resize)];
  const takeInput = async (): Promise<void> => {
    const [input] = await join(sandbox, { action: "input", job }, signal);
    listeners.push(terminal.onData((text) => input.write(new TextEncoder().encode(text))));
    if (wasRunning) resize();
    if (wasRunning && isFresh) terminal.write("[Your shell is still running. Ctrl+L draws it again.]\r\n");
    onReady();
    for (;;) await input.frame();
  };
  // A shell that has exited takes no input, and its output says so.
  takeInput().catch(() => {});
  try {
    for (let offset = Number(joined.offset); ; ) {
      const { kind, payload, message } = await output.frame();
      if (message.type === "exited") return sessionStorage.removeItem(`terminal-${sandbox}`);
      if (kind !== STDOUT && kind !== STDERR) continue;
      // The receipt waits for the screen, which slows a flood down.
      await new Promise<void>((written) => terminal.write(payload, written));
      offset += payload.length;
      output.say({ offset, last: true });
    }
  } finally {
    for (const listener of listeners) listener.dispose();
  }
}

const EXITED = "The shell has exited.";

export function Shell({ sandbox }: { sandbox: string }) {
  const holder = useRef<HTMLDivElement>(null);
  const [status, setStatus] = useState("Connecting…");
  const [round, setRound] = useState(0);
  useEffect(() => {
    if (!holder.current) return;
    const [terminal, fit] = [
      new Terminal({ fontSize: 13, theme: { background: "#11161c" } }),
      new FitAddon(),
    ];
    terminal.loadAddon(fit);
    terminal.open(holder.current);
    terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
    const sizes = new ResizeObserver(() => fit.fit());
    sizes.observe(holder.current);
    fit.fit();

    const closing = new AbortController();
    const stayAttached = async (): Promise<void> => {
      while (!closing.signal.aborted) {
        const attempt = new AbortController();
        try {
          await attach(sandbox, terminal, AbortSignal.any([closing.signal, attempt.signal]), () =>
            setStatus(""),
          );
          return setStatus(EXITED);
        } catch (error) {
          if (!closing.signal.aborted) setStatus(`${messageOf(error)} Trying again…`);
        } finally {
          attempt.abort();
        }
        await sleep(1500);
      }
    };
    setStatus("Connecting…");
    stayAttached();
    return () => {
      closing.abort();
      sizes.disconnect();
      terminal.dispose();
    };
  }, [sandbox, round]);
  return (
    <>
      <div class="shell">
        <div ref={holder} />
      </div>
      <p class="row muted">
        <span role="status">{status || "Connected as root. Shift+Tab leaves the terminal."}</span>
        {status === EXITED && (
          <button type="button" onClick={() => setRound(round + 1)}>
            Start another
          </button>
        )}
      </p>
    </>
  );
}
