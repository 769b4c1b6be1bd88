// The pages that a sandbox serves. Each port has an origin of its own, so none can reach this page or its key.

import { useState } from "preact/hooks";
import { useLoad } from "../live";
import { Await, Empty, useViewer } from "../parts";
import type { Sandbox } from "../types";
import { type Conversation, converse, DATA, END, ROOT } from "./agent";

const LISTENING = "0A";
const MAX_TABLE = 8 << 20;

async function text(conversation: Conversation): Promise<string> {
  let all = "";
  while (all.length < MAX_TABLE) {
    const { kind, payload } = await conversation.frame();
    if (kind === END) break;
    if (kind === DATA) all += new TextDecoder().decode(payload);
  }
  return all;
}

async function openPorts(sandbox: string, signal: AbortSignal): Promise<number[]> {
  const table = (path: string): Promise<string> =>
    converse(sandbox, { type: "tree", path, owner: ROOT, operation: { type: "download" } }, text, signal);
  // A kernel without IPv6 has only the first.
  const tables = await Promise.all([table("/proc/net/tcp"), table("/proc/net/tcp6").catch(() => "")]);
  const sockets = tables.flatMap((table) => table.split("\n")).map((line) => line.trim().split(/\s+/));
  const ports = sockets
    .filter((row) => row[3] === LISTENING)
    .map((row) => Number.parseInt(row[1]?.slice(-4) ?? "", 16));
  return [...new Set(ports.filter((port) => port > 0))].sort((a, b) => a - b);
}

export function Previews({ sandbox }: { sandbox: Sandbox }) {
  const loaded = useLoad("", (signal) => openPorts(sandbox.id, signal), { live: false, everyMs: 3000 });
  const [chosen, choose] = useState({ port: 0, round: 0 });
  const { domain } = useViewer().status;
  const address = `${location.protocol}//${chosen.port}-${sandbox.id}.${domain}/`;
  if (sandbox.settings.traffic.private) {
    return (
      <Empty title="This sandbox's ports are private">
        A browser cannot send their token. Use <code>forkling forward</code>.
      </Empty>
    );
  }
  return (
    <>
      <Await loaded={loaded} what="the open ports">
        {(ports) =>
          ports.length ? (
            <p class="row">
              {ports.map((port) => (
                <button
                  key={port}
                  type="button"
                  aria-pressed={port === chosen.port}
                  onClick={() => choose({ port, round: chosen.round + 1 })}
                >
                  Port {port}
                </button>
              ))}
              {chosen.port ? (
                <a href={address} target="_blank" rel="noopener noreferrer">
                  Open in a tab
                </a>
              ) : (
                <span class="muted">Pick one to see its page.</span>
              )}
            </p>
          ) : (
            <Empty title="No port is open">
              Start a server in the terminal, such as <code>python3 -m http.server</code>.
            </Empty>
          )
        }
      </Await>
      {chosen.port > 0 && (
        <iframe
          key={chosen.round}
          title={`Port ${chosen.port}`}
          src={address}
          sandbox="allow-scripts allow-forms allow-same-origin"
        />
      )}
    </>
  );
}
