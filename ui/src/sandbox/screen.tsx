// One sandbox.

import { Fork, PauseOrResume, Remove, TakeCheckpoint } from "../actions";
import { at, get } from "../api";
import { age, shapeOf, titleOf } from "../format";
import { useLoad } from "../live";
import { Await, Badge, Empty, LabelList, useViewer } from "../parts";
import type { Sandbox } from "../types";
import { Cell } from "./cell";
import { Files } from "./files";
import { Previews } from "./previews";
import { Processes } from "./processes";
import { Shell } from "./terminal";

const TABS = {
  terminal: "Terminal",
  python: "Python",
  files: "Files",
  processes: "Processes",
  previews: "Previews",
};

function Tab({ sandbox, tab }: { sandbox: Sandbox; tab: string }) {
  if (!useViewer().mayWrite) {
    return <Empty title="Your key is read-only">Sign in with a user's key to look inside a sandbox.</Empty>;
  }
  if (sandbox.template === "probe") {
    return <Empty title="A probe guest runs no programs">Create a sandbox from another template.</Empty>;
  }
  if (sandbox.state !== "running") {
    const outcome = sandbox.state === "paused" ? "to go on" : "to go back to its last recovery point";
    return (
      <Empty title={`It is ${sandbox.state}${sandbox.reason ? `: ${sandbox.reason}` : ""}`}>
        Resume it {outcome}.
      </Empty>
    );
  }
  if (tab === "python") return <Cell sandbox={sandbox.id} />;
  if (tab === "files") return <Files sandbox={sandbox.id} />;
  if (tab === "processes") return <Processes sandbox={sandbox.id} />;
  return tab === "previews" ? <Previews sandbox={sandbox} /> : <Shell sandbox={sandbox.id} />;
}

/** It opens on its processes, since a terminal would start a shell in a sandbox that was only to be looked at. */
export function SandboxScreen({ id, tab = "processes" }: { id: string; tab?: string }) {
  const loaded = useLoad(id, () => get<Sandbox>(at(id)));
  return (
    <Await loaded={loaded} what="the sandbox">
      {(sandbox) => (
        <>
          <div class="row title">
            <h1>
              {titleOf(sandbox)} <Badge state={sandbox.state} />
            </h1>
            <span />
            <PauseOrResume of={sandbox} />
            <TakeCheckpoint of={sandbox} />
            <Fork of={sandbox} />
            <Remove of={sandbox} after={() => location.assign("#/sandboxes")} />
          </div>
          <p class="muted">
            <code>{sandbox.id}</code> · {sandbox.template} · {shapeOf(sandbox.shape)} ·{" "}
            {age(sandbox.created_at)} old · <a href={`#/tree/${sandbox.id}`}>Its tree</a>{" "}
            <LabelList labels={sandbox.settings.metadata} />
          </p>
          <nav class="tabs" aria-label="Parts of the sandbox">
            {Object.entries(TABS).map(([name, title]) => (
              <a key={name} href={`#/sandboxes/${id}/${name}`} aria-current={name === tab && "page"}>
                {title}
              </a>
            ))}
          </nav>
          <Tab sandbox={sandbox} tab={tab} />
        </>
      )}
    </Await>
  );
}
