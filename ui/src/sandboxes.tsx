// The list of sandboxes, and the project's events.

import { useState } from "preact/hooks";
import { Create, Fork, PauseOrResume, Remove } from "./actions";
import { get } from "./api";
import { age, bytes, counted, matches, pairsOf, titleOf } from "./format";
import { events, useLoad } from "./live";
import { Await, Badge, Empty, LabelList, Table, useViewer } from "./parts";
import { useStore } from "./store";
import type { Sandbox, Stats } from "./types";

function List({ sandboxes }: { sandboxes: Sandbox[] }) {
  const stats = useLoad("", () => get<Stats[]>("/stats"), { everyMs: 3000 });
  const byId = new Map(stats.data?.map((each) => [each.id, each]));
  const figure = (show: (stats: Stats) => string) => (sandbox: Sandbox) => {
    const own = byId.get(sandbox.id);
    return own ? show(own) : "–";
  };
  const actions = (sandbox: Sandbox) => (
    <div class="row">
      <PauseOrResume of={sandbox} />
      <Fork of={sandbox} />
      <Remove of={sandbox} />
    </div>
  );
  return (
    <Table
      label="Sandboxes"
      rows={sandboxes}
      keyOf={({ id }) => id}
      columns={{
        Sandbox: (sandbox) => (
          <>
            <a href={`#/sandboxes/${sandbox.id}`}>{titleOf(sandbox)}</a>{" "}
            <LabelList labels={sandbox.settings.metadata} />
          </>
        ),
        State: ({ state }) => <Badge state={state} />,
        Template: ({ template }) => template,
        "CPU time#": figure((own) => `${own.cpu_seconds.toFixed(2)} s`),
        "Memory#": figure((own) => bytes(own.resident_bytes)),
        "Stored#": figure((own) => bytes(own.own_stored_bytes)),
        "Age#": ({ created_at }) => age(created_at),
        ...(useViewer().mayWrite ? { Actions: actions } : {}),
      }}
    />
  );
}

function Events() {
  const latest = useStore(events);
  if (!latest) return <p class="loading">Loading events…</p>;
  if (!latest.length)
    return <Empty title="Nothing has happened yet">Create a sandbox, and it shows here.</Empty>;
  return (
    <Table
      label="Events"
      rows={latest.toReversed()}
      keyOf={({ sequence }) => sequence}
      columns={{
        Time: ({ time }) => new Date(time).toLocaleTimeString(),
        Event: ({ kind }) => kind.replace(".", " "),
        Subject: ({ subject, name }) => titleOf({ id: subject, name }),
        By: ({ actor }) => actor ?? "the daemon",
        Why: ({ reason }) => reason,
      }}
    />
  );
}

export function Sandboxes() {
  const loaded = useLoad("", () => get<Sandbox[]>("/sandboxes?reverse=true"));
  const [text, setText] = useState("");
  const [state, setState] = useState("");
  const isWanted = (it: Sandbox): boolean =>
    [it.state, ""].includes(state) &&
    matches(text, [it.id, it.name, it.template, ...pairsOf(it.settings.metadata)]);
  const shown = loaded.data?.filter(isWanted) ?? [];
  return (
    <>
      <div class="row title">
        <h1>Sandboxes</h1>
        <span class="muted">
          {loaded.data && `${shown.length} of ${counted(loaded.data.length, "sandbox", "sandboxes")}`}
        </span>
        <input
          type="search"
          aria-label="Filter"
          placeholder="Name, template or label"
          onInput={(event) => setText(event.currentTarget.value)}
        />
        <select aria-label="State" onChange={(event) => setState(event.currentTarget.value)}>
          <option value="">Any state</option>
          {["running", "paused", "exited", "interrupted"].map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        <Create />
      </div>
      <Await loaded={loaded} what="the sandboxes">
        {(all) =>
          shown.length ? (
            <List sandboxes={shown} />
          ) : all.length ? (
            <Empty title="No sandbox matches">Change the filter or the state.</Empty>
          ) : (
            <Empty title="No sandboxes yet">
              Create one here or with <code>forkling create</code>, using a user's key.
            </Empty>
          )
        }
      </Await>
      <h2>Events</h2>
      <Events />
    </>
  );
}
