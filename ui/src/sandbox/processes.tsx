import { bytes, number } from "../format";
import { useLoad } from "../live";
import { Await, Table } from "../parts";
import { list } from "./agent";

export function Processes({ sandbox }: { sandbox: string }) {
  const pace = { live: false, everyMs: 3000 };
  const loaded = useLoad("", (signal) => list(sandbox, { type: "processes" }, "process", signal), pace);
  return (
    <Await loaded={loaded} what="the processes">
      {(processes) => (
        <Table
          label="Processes"
          rows={processes}
          keyOf={(process) => Number(process.pid)}
          columns={{
            "PID#": (process) => Number(process.pid),
            User: (process) => String(process.user),
            State: (process) => String(process.state),
            "Memory#": (process) => bytes(Number(process.resident_bytes)),
            "CPU time#": (process) => `${number(Number(process.cpu_ms) / 1000, 3)} s`,
            Command: (process) => <code>{String(process.command)}</code>,
          }}
        />
      )}
    </Await>
  );
}
