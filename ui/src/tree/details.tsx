// The node that is picked.

import { Fork, Remove } from "../actions";
import { at, call, get } from "../api";
import { number, titleOf } from "../format";
import { useLoad } from "../live";
import { Await, Badge, DialogButton, LabelList, Text, useViewer } from "../parts";
import type { Sandbox, State, TreeNode } from "../types";
import type { Placed } from "./layout";

function SandboxField({ like, usual }: { like: State; usual?: string }) {
  const loaded = useLoad("", () => get<Sandbox[]>("/sandboxes"), { live: false });
  const fits = (it: Sandbox): boolean => it.template === like.template && it.shape.cpus === like.shape.cpus;
  const usualFirst = (a: Sandbox, b: Sandbox): number => Number(b.id === usual) - Number(a.id === usual);
  return (
    <Await loaded={loaded} what="the sandboxes">
      {(all) =>
        all.some(fits) ? (
          <label>
            Sandbox
            <select name="sandbox">
              {all
                .filter(fits)
                .sort(usualFirst)
                .map((it) => (
                  <option key={it.id} value={it.id}>
                    {titleOf(it)}
                  </option>
                ))}
            </select>
          </label>
        ) : (
          <p>No sandbox has this template and number of vCPUs. Fork the checkpoint instead.</p>
        )
      }
    </Await>
  );
}

function RollBack({ to, placed }: { to: State; placed: Placed }) {
  let above = placed.parent;
  while (above && above.node.kind !== "sandbox") above = above.parent;
  const run = async (fields: FormData): Promise<string> => {
    if (!fields.has("sandbox")) throw new Error("There is no sandbox to roll back.");
    const route = at(String(fields.get("sandbox")), "/rollback");
    return `${titleOf(await call<Sandbox>("POST", route, { checkpoint: to.id }))} is at ${titleOf(to)}.`;
  };
  return (
    <DialogButton
      button="Roll back to it"
      title={`Roll back to ${titleOf(to)}?`}
      confirm="Roll back"
      isDangerous
      run={run}
    >
      <p>The sandbox loses whatever no checkpoint has kept. Its volumes are left as they are.</p>
      <SandboxField like={to} usual={above?.node.id} />
    </DialogButton>
  );
}

interface Props {
  placed: Placed;
  pinned?: TreeNode;
  onPin(): void;
}

export function Details({ placed, pinned, onPin }: Props) {
  const { node } = placed;
  const route = `/${node.kind === "sandbox" ? "sandboxes" : "checkpoints"}/${node.id}`;
  const loaded = useLoad(route, () => get<State>(route));
  return (
    <>
      <div aria-live="polite">
        <h2>
          {titleOf(node)} <Badge state={node.kind === "sandbox" ? node.state : "checkpoint"} />
        </h2>
        {node.score !== null && (
          <p>
            Score <strong class="figure">{number(node.score, 6)}</strong>
          </p>
        )}
        <LabelList labels={node.labels} />
      </div>
      <div class="row">
        <Fork of={node} />
        {useViewer().mayWrite && (
          <button type="button" aria-pressed={pinned?.id === node.id} onClick={onPin}>
            {pinned ? "Stop comparing" : "Compare with…"}
          </button>
        )}
        {node.kind === "checkpoint" && loaded.data && <RollBack to={loaded.data} placed={placed} />}
        <Remove of={node} />
      </div>
      {pinned?.id === node.id && <p class="muted">Now pick the other node.</p>}
      <p class="row">
        {node.kind === "sandbox" && <a href={`#/sandboxes/${node.id}`}>Open</a>}
        <a href={`#/tree/${node.id}`}>Show only its descendants</a>
      </p>
      <h3>Output</h3>
      <Await loaded={loaded} what="its output">
        {({ settings: { output } }) =>
          output ? (
            <Text label="Output">{output}</Text>
          ) : (
            <p class="muted">None. A search keeps each step's here.</p>
          )
        }
      </Await>
    </>
  );
}
