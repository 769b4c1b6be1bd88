// Python, in the sandbox's lasting interpreter. Results are shown as text and pictures, never as a guest's HTML.

import { useEffect, useRef, useState } from "preact/hooks";
import { messageOf } from "../api";
import { Empty, Text } from "../parts";
import { type Bytes, type Conversation, converse, DATA, END, perform, STDERR, STDOUT } from "./agent";

const MAX_TEXT = 200_000;
const MAX_RESULTS = 64 << 20;
const MOST_PARTS = 200;

interface Part {
  text?: string;
  picture?: string;
  isError?: boolean;
}

function partOf(result: Record<string, unknown>): Part {
  const kind = ["png", "jpeg"].find((kind) => typeof result[kind] === "string");
  if (kind) return { picture: `data:image/${kind};base64,${result[kind]}` };
  if (typeof result.svg === "string")
    return { picture: `data:image/svg+xml,${encodeURIComponent(result.svg)}` };
  return { text: String(result.text ?? "") };
}

/** Shows all that the cell has given so far, after each frame. */
async function follow(conversation: Conversation, show: (parts: Part[]) => void): Promise<void> {
  const [results, decoder]: [Part[], TextDecoder] = [[], new TextDecoder()];
  let [printed, size] = ["", 0];
  const pending: Bytes[] = [];
  for (let isOver = false; !isOver; ) {
    const { kind, payload, message } = await conversation.frame();
    if (kind === STDOUT || kind === STDERR) {
      printed += decoder.decode(payload, { stream: true });
      if (printed.length > MAX_TEXT) printed = `[earlier output left out]\n${printed.slice(-MAX_TEXT / 2)}`;
    } else if (kind === DATA) {
      size += payload.length;
      if (size > MAX_RESULTS || results.length >= MOST_PARTS)
        throw new Error("The cell has more results than fit here.");
      pending.push(payload);
    } else if (kind === END) {
      results.push(partOf(JSON.parse(await new Blob(pending.splice(0)).text())));
    } else if (message.type === "evaluated") {
      if (message.error)
        results.push({ text: String((message.error as { traceback: unknown }).traceback), isError: true });
      isOver = true;
    }
    show([...(printed ? [{ text: printed }] : []), ...results]);
  }
}

export function Cell({ sandbox }: { sandbox: string }) {
  const draft = `cell-${sandbox}`;
  const editor = useRef<HTMLTextAreaElement>(null);
  const [parts, setParts] = useState<Part[] | null>(null);
  const [running, setRunning] = useState<number | null>(null);
  const [closing] = useState(() => new AbortController());
  useEffect(() => () => closing.abort(), [closing]);

  const run = async (): Promise<void> => {
    if (running !== null) return;
    const id = Math.floor(Math.random() * Number.MAX_SAFE_INTEGER);
    const request = { type: "eval", code: editor.current?.value, id, notebook: {} };
    setRunning(id);
    setParts([]);
    try {
      await converse(sandbox, request, (conversation) => follow(conversation, setParts), closing.signal);
    } catch (error) {
      setParts((parts) => [...(parts ?? []), { text: messageOf(error), isError: true }]);
    }
    setRunning(null);
  };
  return (
    <>
      <textarea
        ref={editor}
        aria-label="Python code"
        rows={7}
        spellcheck={false}
        placeholder={"import matplotlib.pyplot as plt\nplt.plot([1, 4, 9]);"}
        defaultValue={sessionStorage.getItem(draft) ?? ""}
        onInput={(event) => sessionStorage.setItem(draft, event.currentTarget.value)}
        onKeyDown={(event) => {
          if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey || event.shiftKey)) return;
          event.preventDefault();
          run();
        }}
      />
      <p class="row">
        <button type="button" class="primary" aria-disabled={running !== null} onClick={run}>
          {running === null ? "Run" : "Running…"}
        </button>
        {running !== null && (
          <button
            type="button"
            onClick={() => perform(sandbox, { type: "interrupt", id: running }).catch(() => {})}
          >
            Interrupt
          </button>
        )}
        <span class="muted">Shift+Enter runs it.</span>
      </p>
      {parts === null && (
        <Empty title="Nothing has run here yet">
          Variables stay from one run to the next, and through forks.
        </Empty>
      )}
      {parts?.length === 0 && running === null && <p class="muted">It ran, and showed nothing.</p>}
      {parts?.map(({ text, picture, isError }, place) =>
        picture ? (
          <img key={place} class="picture" src={picture} alt="A plot from the cell" />
        ) : (
          <Text key={place} label={isError ? "Error" : "Result"}>
            <span class={isError ? "failure" : ""}>{text}</span>
          </Text>
        ),
      )}
    </>
  );
}
