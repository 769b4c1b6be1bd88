// The tree of sandboxes and checkpoints.

import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { at, get } from "../api";
import { counted, number, titleOf } from "../format";
import { useLoad } from "../live";
import { Await, Empty, useViewer } from "../parts";
import { useStore } from "../store";
import { isDark } from "../theme";
import type { TreeNode } from "../types";
import { Details } from "./details";
import { Comparison } from "./diff";
import { Graph, scoreColour } from "./graph";
import { type Layout, layOut, type Placed } from "./layout";

const SCALE = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(scoreColour)})`;

/** Where a key leads from a node. */
function neighbour(layout: Layout, from: Placed | undefined, key: string): Placed | undefined {
  if (key === "b") return layout.ranked[0];
  if (!key.startsWith("Arrow")) return undefined;
  if (!from) return layout.all[0];
  if (key === "ArrowLeft") return from.parent ?? from;
  if (key === "ArrowRight") return from.children[0] ?? from;
  const next = layout.all[layout.all.indexOf(from) + (key === "ArrowDown" ? 1 : -1)];
  return next?.column === from.column ? next : from;
}

function Explorer({ nodes }: { nodes: TreeNode[] }) {
  const layout = useMemo(() => layOut(nodes), [nodes]);
  const [pickedId, pick] = useState<string | undefined>(undefined);
  const [pinnedId, pin] = useState<string | undefined>(undefined);
  const [picked, pinned] = [pickedId, pinnedId].map((id) => layout.byId.get(id ?? ""));
  const canvas = useRef<HTMLCanvasElement>(null);
  const graph = useRef<Graph | null>(null);
  const { mayWrite } = useViewer();
  useStore(isDark);
  useEffect(() => () => graph.current?.close(), []);
  useEffect(() => {
    graph.current ??= canvas.current && new Graph(canvas.current);
    graph.current?.show(layout, [pickedId, pinnedId]);
  });

  const togglePin = (): void => pin(pinned || !mayWrite ? undefined : pickedId);
  const commands: Record<string, () => void> = {
    "+": () => graph.current?.zoom(2),
    "-": () => graph.current?.zoom(0.5),
    "0": () => graph.current?.fit(),
    c: togglePin,
  };
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [next, command] = [neighbour(layout, picked, event.key), commands[event.key]];
    if (next) pick(next.node.id);
    command?.();
    if (next || command) event.preventDefault();
  };
  const onClick = (event: MouseEvent): void => {
    const hit = graph.current?.nearest(event.offsetX, event.offsetY);
    if (hit && event.shiftKey && mayWrite) pin(pinnedId ?? pickedId);
    if (hit) pick(hit.node.id);
  };
  const [high, low] = [layout.ranked[0], layout.ranked.at(-1)].map((it) => number(it?.node.score ?? 0));
  return (
    <>
      <div class="explorer">
        <div class="graph">
          <canvas
            ref={canvas}
            tabIndex={0}
            aria-label={`A tree of ${counted(nodes.length, "node")}`}
            aria-describedby="keys"
            onKeyDown={onKeyDown}
            onClick={onClick}
          />
          <div class="row">
            <button type="button" aria-label="Zoom in" onClick={commands["+"]}>
              +
            </button>
            <button type="button" aria-label="Zoom out" onClick={commands["-"]}>
              −
            </button>
            <button type="button" onClick={commands["0"]}>
              Fit
            </button>
            <span class="muted">■ sandbox ● checkpoint</span>
            {layout.ranked.length > 0 && (
              <span class="row scale">
                {low} <span style={{ background: SCALE }} /> {high}
              </span>
            )}
          </div>
        </div>
        <aside aria-label="Node">
          {picked ? (
            <Details key={picked.node.id} placed={picked} pinned={pinned?.node} onPin={togglePin} />
          ) : (
            <Empty title="Pick a node">
              See its output, fork it, or roll back to it. Shift-click another for their diff.
            </Empty>
          )}
          {layout.ranked.length > 0 && <h3>Best</h3>}
          <ol class="best">
            {layout.ranked.slice(0, 5).map(({ node, share }) => (
              <li key={node.id}>
                <button type="button" aria-current={node.id === pickedId} onClick={() => pick(node.id)}>
                  <i style={{ background: scoreColour(share ?? 0) }} />
                  <b>{number(node.score ?? 0)}</b>{" "}
                  <span>{node.name ?? node.labels.action ?? titleOf(node)}</span>
                </button>
              </li>
            ))}
          </ol>
        </aside>
      </div>
      <p id="keys" class="muted">
        Drag to pan, and scroll to zoom. In the tree, the arrow keys move, <kbd>b</kbd> picks the best,{" "}
        <kbd>c</kbd> compares with the next pick, <kbd>+</kbd> and <kbd>-</kbd> zoom, and <kbd>0</kbd> fits.
      </p>
      {picked && pinned && picked !== pinned && <Comparison from={pinned.node} to={picked.node} />}
    </>
  );
}

export function TreeScreen({ root }: { root?: string }) {
  const [label, setLabel] = useState("");
  const query = `/tree?sizes=false${label && `&label=${encodeURIComponent(label)}`}`;
  const loaded = useLoad(query, (signal) => get<TreeNode[]>(root ? at(root, query) : query, signal));
  return (
    <>
      <div class="row title">
        <h1>Tree</h1>
        <span class="muted">{loaded.data && counted(loaded.data.length, "node")}</span>
        {root && <a href="#/tree">Show everything</a>}
        <input
          type="search"
          aria-label="Label"
          placeholder="Label, or label=value"
          onChange={(event) => setLabel(event.currentTarget.value.trim())}
        />
      </div>
      <Await loaded={loaded} what="the tree">
        {(nodes) =>
          nodes.length ? (
            <Explorer nodes={nodes} />
          ) : label ? (
            <Empty title="No node has that label">Change the filter.</Empty>
          ) : (
            <Empty title="The tree is empty">
              Create a sandbox and fork it, or run a search such as <code>forkling.beam_search</code>. It
              grows here.
            </Empty>
          )
        }
      </Await>
    </>
  );
}
