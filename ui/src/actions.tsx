// What can be done to a sandbox or a checkpoint, from any screen.

import { at, call, get, Refusal } from "./api";
import { titleOf } from "./format";
import { useLoad } from "./live";
import { Action, DialogButton, notice } from "./parts";
import type { Sandbox, Template } from "./types";

type Named = { id: string; name: string | null };

export const BUILT_IN = {
  "code-interpreter-v1": "Python with pandas and matplotlib, and JavaScript",
  base: "Debian with Python, Node, gcc and Git",
  docker: "A running Docker engine",
  desktop: "A display and Chromium",
};

export function Fork({ of }: { of: Named }) {
  const run = async (): Promise<string> => {
    const forks = await call<Sandbox[]>("POST", at(of.id, "/fork"));
    return `Forked ${titleOf(of)} as ${forks.map(titleOf)}.`;
  };
  return (
    <Action label={`Fork ${titleOf(of)}`} run={run}>
      Fork
    </Action>
  );
}

export function PauseOrResume({ of }: { of: Named & { state: string } }) {
  const verb = of.state === "running" ? "Pause" : "Resume";
  const run = async (): Promise<string> => {
    const { state } = await call<Sandbox>("POST", at(of.id, `/${verb.toLowerCase()}`));
    const hadEnded = of.state === "exited" || of.state === "interrupted";
    return `${titleOf(of)} is ${state}${hadEnded ? ", from its last recovery point" : ""}.`;
  };
  return (
    <Action label={`${verb} ${titleOf(of)}`} run={run}>
      {verb}
    </Action>
  );
}

export function TakeCheckpoint({ of }: { of: Named }) {
  const run = async (): Promise<string> =>
    `Kept its state as ${titleOf(await call<Named>("POST", at(of.id, "/checkpoint"), { wait: true }))}.`;
  return <Action run={run}>Checkpoint</Action>;
}

export function Remove({ of, after }: { of: Named; after?: () => void }) {
  const run = async (): Promise<string> => {
    await call("DELETE", at(of.id));
    after?.();
    return `Removed ${titleOf(of)}.`;
  };
  const label = `Remove ${titleOf(of)}`;
  return (
    <DialogButton button="Remove" label={label} title={`${label}?`} confirm="Remove" isDangerous run={run}>
      <p>Its memory and files are deleted for good. Forks and checkpoints that were made from it stay.</p>
    </DialogButton>
  );
}

function TemplateField({ initial }: { initial: string }) {
  const own = useLoad("", () => get<Template[]>("/templates")).data ?? [];
  const tagged = own.flatMap(({ name, tags }) =>
    tags.map((tag) => `${name}:${tag.name}`.replace(/:default$/, "")),
  );
  return (
    <label>
      Template
      <select name="template">
        {[...new Set([initial, ...Object.keys(BUILT_IN), ...tagged, "probe"])].map((name) => (
          <option key={name}>{name}</option>
        ))}
      </select>
    </label>
  );
}

export function Create({ template }: { template?: string }) {
  const run = async (fields: FormData): Promise<string> => {
    const options = { template: fields.get("template"), name: String(fields.get("name")).trim() || null };
    const create = (): Promise<Sandbox> => call("POST", "/sandboxes", options);
    const made = await create().catch(async (error) => {
      if (!(error instanceof Refusal && error.kind === "needs_setup")) throw error;
      notice.set({ text: `Building ${options.template} for its first use, which takes minutes.` });
      await call("POST", "/prepare", options);
      return create();
    });
    return `${titleOf(made)} is ${made.state}.`;
  };
  const [button, label] = template ? ["Create", `Create from ${template}`] : ["Create a sandbox"];
  return (
    <DialogButton button={button} label={label} title="Create a sandbox" confirm="Create" run={run}>
      <label>
        Name, if you like <input name="name" autocomplete="off" />
      </label>
      <TemplateField initial={template ?? "code-interpreter-v1"} />
    </DialogButton>
  );
}
