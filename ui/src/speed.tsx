// This daemon's latencies, and the memory that its sandboxes share.

import { get } from "./api";
import { Bars } from "./bars";
import { bytes, counted, number, titleOf } from "./format";
import { useLoad } from "./live";
import { Await, Empty, Table, useViewer } from "./parts";
import type { Latency, Stats } from "./types";

const OPERATIONS = ["create", "resume", "fork", "rollback", "checkpoint", "pause"];
const MOST_BARS = 20;
const MIB = 1 << 20;

function Times({ title, rows }: { title: string; rows: Latency[] }) {
  const series = { Median: rows.map((row) => row.p50_ms), "99th percentile": rows.map((row) => row.p99_ms) };
  return (
    <>
      <h2>{title}</h2>
      <div class="split even">
        <Bars label={`${title}, as a plot`} unit="ms" names={rows.map((row) => row.phase)} series={series} />
        <Table
          label={title}
          rows={rows}
          keyOf={({ phase }) => phase}
          columns={{
            Name: ({ phase }) => phase,
            "Median#": ({ p50_ms }) => `${number(p50_ms, 3)} ms`,
            "99th percentile#": ({ p99_ms }) => `${number(p99_ms, 3)} ms`,
            "Samples#": ({ samples }) => samples,
          }}
        />
      </div>
    </>
  );
}

function Latencies() {
  const loaded = useLoad("", () => get<Latency[]>("/latencies"), { everyMs: 3000 });
  const isOperation = ({ phase }: Latency): boolean => OPERATIONS.includes(phase);
  return (
    <Await loaded={loaded} what="the latencies">
      {(all) =>
        all.some(isOperation) ? (
          <>
            <Times title="Operations" rows={all.filter(isOperation)} />
            <Times title="Phases" rows={all.filter((row) => !isOperation(row))} />
            <p class="muted">
              Phases nest and overlap, and some run in the background, so they do not add up.
            </p>
          </>
        ) : (
          <Empty title="Nothing has been timed yet">Create, fork or resume a sandbox.</Empty>
        )
      }
    </Await>
  );
}

function Sharing({ running }: { running: Stats[] }) {
  if (!running.length)
    return <Empty title="No sandbox is running">Resume one and fork it, to see what they share.</Empty>;
  const sum = (of: (stats: Stats) => number): number => running.reduce((total, each) => total + of(each), 0);
  const [mapped, own] = [sum((it) => it.resident_bytes), sum((it) => it.private_bytes)];
  const largest = running.toSorted((a, b) => b.resident_bytes - a.resident_bytes).slice(0, MOST_BARS);
  const series = {
    Shared: largest.map((it) => (it.resident_bytes - it.private_bytes) / MIB),
    "Its own": largest.map((it) => it.private_bytes / MIB),
  };
  return (
    <>
      <p>
        <strong class="figure">{Math.round((100 * (mapped - own)) / Math.max(1, mapped))}% shared</strong>{" "}
        {counted(running.length, "running sandbox has", "running sandboxes have")} {bytes(mapped)} mapped, and
        only {bytes(own)} of that is private. The rest is pages of templates, parents and checkpoints, which
        are in RAM once.
      </p>
      <Bars label="Memory of each sandbox" unit="MiB" names={largest.map(titleOf)} series={series} stacked />
    </>
  );
}

export function Speed() {
  const stats = useLoad("", () => get<Stats[]>("/stats"), { everyMs: 3000 });
  const { isOperator, status } = useViewer();
  return (
    <>
      <h1>Speed</h1>
      <p class="muted">
        The last 256 of each, as this daemon timed them. They leave out the request's way and the guest's
        answer.
        {status.host === "emulated" && " This daemon is on the emulated host, which is far slower than KVM."}
      </p>
      {isOperator ? (
        <Latencies />
      ) : (
        <Empty title="Latencies cover all projects">
          Sign in with an administrator's key of the default project.
        </Empty>
      )}
      <h2>Memory</h2>
      <Await loaded={stats} what="the memory figures">
        {(all) => <Sharing running={all.filter(({ state }) => state === "running")} />}
      </Await>
    </>
  );
}
