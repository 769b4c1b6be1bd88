// What differs between two nodes.

import { useEffect, useRef, useState } from "preact/hooks";
import { at, call } from "../api";
import { counted, titleOf } from "../format";
import { useLoad } from "../live";
import { Await, Empty, Text } from "../parts";
import type { Diff, TreeNode } from "../types";

const MOST_LINES = 5000;
const LETTERS = { added: "A", changed: "M", removed: "D" };
const KINDS: Record<string, string> = { "+": "added", "-": "removed", "@": "hunk" };

function Changes({ diff: { files, started, ended } }: { diff: Diff }) {
  const lines = [
    ...files.map((file) => [file.change, `${LETTERS[file.change]} ${file.path}${file.folder ? "/" : ""}`]),
    ...started.map(({ pid, command }) => ["added", `started ${pid} ${command}`]),
    ...ended.map(({ pid, command }) => ["removed", `ended ${pid} ${command}`]),
    ...files
      .flatMap(({ patch }) => (patch ? `\n${patch}`.split("\n").slice(0, -1) : []))
      .map((line) => [KINDS[line[0] ?? ""], line]),
  ];
  if (!lines.length)
    return (
      <Empty title="No differences">
        Their files there and their processes are the same. Memory is not compared.
      </Empty>
    );
  return (
    <Text label="Differences">
      {lines.slice(0, MOST_LINES).map(([kind, line], place) => (
        <span key={place} class={`line ${kind ?? ""}`}>{`${line}\n`}</span>
      ))}
      {lines.length > MOST_LINES &&
        `${counted(lines.length - MOST_LINES, "more line")}; name a smaller folder.`}
    </Text>
  );
}

export function Comparison({ from, to }: { from: TreeNode; to: TreeNode }) {
  const [path, setPath] = useState(sessionStorage.getItem("compared") ?? "/");
  const [gitignore, setGitignore] = useState(false);
  const options = { paths: [path], patches: true, gitignore };
  const load = (signal: AbortSignal): Promise<Diff> =>
    call("POST", at(from.id, `/diff/${to.id}`), options, signal);
  const loaded = useLoad(JSON.stringify([from.id, to.id, options]), load, { live: false });
  const section = useRef<HTMLElement>(null);
  // It appears below the tree, where it would be missed.
  useEffect(() => {
    section.current?.scrollIntoView({ block: "nearest" });
  }, []);
  return (
    <section ref={section} aria-label="Comparison">
      <form
        class="row title"
        onSubmit={(event) => {
          event.preventDefault();
          const typed = String(new FormData(event.currentTarget).get("path")).trim() || "/";
          sessionStorage.setItem("compared", typed);
          if (typed === path) loaded.retry();
          setPath(typed);
        }}
      >
        <h2>
          From {titleOf(from)} to {titleOf(to)}
        </h2>
        <label class="row">
          <input type="checkbox" onChange={(event) => setGitignore(event.currentTarget.checked)} /> Obey
          .gitignore
        </label>
        <input name="path" aria-label="Folder to compare" defaultValue={path} />
        <button type="submit">Compare</button>
      </form>
      <Await loaded={loaded} what="the differences">
        {(diff) => <Changes diff={diff} />}
      </Await>
    </section>
  );
}
