// The pieces that every screen is made of.

import { type ComponentChildren, createContext } from "preact";
import { useContext, useEffect, useId, useRef, useState } from "preact/hooks";
import { messageOf } from "./api";
import { pairsOf } from "./format";
import { type Loaded, refresh } from "./live";
import { Store, useStore } from "./store";
import type { Labels, Status } from "./types";

type Children = { children?: ComponentChildren };

export interface Viewer {
  mayWrite: boolean;
  isOperator: boolean;
  status: Status;
}

export const ViewerContext = createContext<Viewer>(undefined as never);
export const useViewer = (): Viewer => useContext(ViewerContext);

/** The last action's outcome. */
export const notice = new Store<{ text: string; isError?: boolean } | null>(null);

export function Notice() {
  const shown = useStore(notice);
  useEffect(() => {
    const timer = shown?.isError ? undefined : setTimeout(() => shown && notice.set(null), 6000);
    return () => clearTimeout(timer);
  }, [shown]);
  return (
    <div class="notice" role="status">
      {shown && (
        <p class={shown.isError ? "error" : ""}>
          <span>{shown.text}</span>
          <button type="button" onClick={() => notice.set(null)}>
            Dismiss
          </button>
        </p>
      )}
    </div>
  );
}

export function Empty({ title, children }: { title: string } & Children) {
  return (
    <div class="empty">
      <strong>{title}</strong>
      <p>{children}</p>
    </div>
  );
}

/** Shows data, or that it is loading, or why it failed. */
export function Await<T>(props: {
  loaded: Loaded<T>;
  what: string;
  children: (data: T) => ComponentChildren;
}) {
  const { data, error, retry } = props.loaded;
  return (
    <>
      {error && (
        <p class="error" role="alert">
          <span>
            Cannot load {props.what}: {error}
          </span>
          <button type="button" onClick={retry}>
            Try again
          </button>
        </p>
      )}
      {data !== undefined ? props.children(data) : !error && <p class="loading">Loading {props.what}…</p>}
    </>
  );
}

interface ActionProps extends Children {
  /** What it gives is shown as a notice. */
  run(): Promise<string>;
  /** For a screen reader, where several have the same text. */
  label?: string;
}

/** A button that changes something. It stays focusable while it works. */
export function Action({ run, label, children }: ActionProps) {
  const [isBusy, setBusy] = useState(false);
  const act = async (): Promise<void> => {
    if (isBusy) return;
    setBusy(true);
    try {
      notice.set({ text: await run() });
    } catch (error) {
      notice.set({ text: messageOf(error), isError: true });
    }
    setBusy(false);
    refresh();
  };
  return !useViewer().mayWrite ? null : (
    <button type="button" aria-label={label} aria-disabled={isBusy} onClick={act}>
      {children}
    </button>
  );
}

interface FormProps extends Children {
  button: string;
  label?: string;
  title: string;
  confirm: string;
  /** Whether it destroys something. Cancel then has the focus. */
  isDangerous?: boolean;
  run(fields: FormData): Promise<string>;
}

/** A button that asks first. */
export function DialogButton(props: FormProps) {
  const [isOpen, setOpen] = useState(false);
  const look = props.isDangerous ? "danger" : "primary";
  return !useViewer().mayWrite ? null : (
    <>
      <button type="button" class={look} aria-label={props.label} onClick={() => setOpen(true)}>
        {props.button}
      </button>
      {isOpen && <Dialog {...props} onClose={() => setOpen(false)} />}
    </>
  );
}

function Dialog({ title, confirm, isDangerous, run, children, onClose }: FormProps & { onClose(): void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [{ isBusy, error }, setState] = useState({ isBusy: false, error: "" });
  const heading = useId();
  useEffect(() => dialog.current?.showModal(), []);
  const submit = async (form: HTMLFormElement): Promise<void> => {
    setState({ isBusy: true, error: "" });
    try {
      notice.set({ text: await run(new FormData(form)) });
      dialog.current?.close();
    } catch (error) {
      if (!dialog.current) notice.set({ text: messageOf(error), isError: true });
      setState({ isBusy: false, error: messageOf(error) });
    }
    refresh();
  };
  return (
    <dialog ref={dialog} aria-labelledby={heading} onClose={onClose}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          if (!isBusy) submit(event.currentTarget);
        }}
      >
        <h2 id={heading}>{title}</h2>
        {children}
        {error && (
          <p class="error" role="alert">
            {error}
          </p>
        )}
        <div class="row end">
          <button type="button" onClick={() => dialog.current?.close()}>
            {isBusy ? "Hide" : "Cancel"}
          </button>
          <button type="submit" class={isDangerous ? "primary danger" : "primary"} aria-disabled={isBusy}>
            {isBusy ? "Working…" : confirm}
          </button>
        </div>
      </form>
    </dialog>
  );
}

export function Badge({ state }: { state: string }) {
  return <span class={`badge ${state}`}>{state}</span>;
}

export function LabelList({ labels }: { labels: Labels }) {
  return (
    <span class="labels">
      {pairsOf(labels).map((pair) => (
        <code key={pair}>{pair}</code>
      ))}
    </span>
  );
}

const PAGE = 100;

interface TableProps<T> {
  label: string;
  rows: T[];
  keyOf(row: T): string | number;
  /** By heading. One that ends with `#` has numbers. */
  columns: Record<string, (row: T) => ComponentChildren>;
}

/** On a narrow screen, each row becomes a card. */
export function Table<T>({ label, rows, keyOf, columns }: TableProps<T>) {
  const [shown, setShown] = useState(PAGE);
  const all = Object.entries(columns).map(([name, cell]) => ({
    name: name.replace("#", ""),
    kind: name.endsWith("#") ? "number" : name === "Actions" ? "actions" : undefined,
    cell,
  }));
  return (
    <div class="table">
      <table aria-label={label}>
        <thead>
          <tr>
            {all.map(({ name, kind }) => (
              <th key={name} class={kind}>
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, shown).map((row) => (
            <tr key={keyOf(row)}>
              {all.map(({ name, kind, cell }) => (
                <td key={name} class={kind} data-heading={name}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > shown && (
        <button type="button" onClick={() => setShown(shown + 4 * PAGE)}>
          Show more of {rows.length}
        </button>
      )}
    </div>
  );
}

/** Text that scrolls, by keyboard too. */
export function Text({ label, children }: { label: string } & Children) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the arrow keys scroll it only once it has the focus.
    <section class="text" aria-label={label} tabIndex={0}>
      <pre>{children}</pre>
    </section>
  );
}
