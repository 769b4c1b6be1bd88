// Templates, and the logs of their builds.

import { BUILT_IN, Create } from "./actions";
import { call, get } from "./api";
import { age, shapeOf } from "./format";
import { useLoad } from "./live";
import { Await, Badge, DialogButton, Empty, Table, Text, useViewer } from "./parts";
import type { Build, Template } from "./types";

/** The last tag leads to this build alone. */
const referenceOf = ({ name, tags, build }: Template): string =>
  tags.some((tag) => tag.name === "default") ? name : `${name}:${tags[0]?.name ?? build}`;

function Actions({ template }: { template: Template }) {
  const { name, tags } = template;
  const run = async (): Promise<string> => {
    for (const tag of tags) await call("DELETE", `/templates/${encodeURIComponent(`${name}:${tag.name}`)}`);
    return `Removed that build of ${name}.`;
  };
  const label = `Remove ${referenceOf(template)}`;
  return (
    <div class="row">
      <Create template={referenceOf(template)} />
      <DialogButton button="Remove" label={label} title={`${label}?`} confirm="Remove" isDangerous run={run}>
        <p>This build and its tags are deleted for good. Sandboxes that were made from it stay.</p>
      </DialogButton>
    </div>
  );
}

function Log({ build }: { build: Build }) {
  const everyMs = build.state === "building" ? 1000 : undefined;
  const log = useLoad(build.id + build.state, () => get<string>(`/builds/${build.id}`), {
    live: false,
    everyMs,
  });
  return (
    <Await loaded={log} what="the log">
      {(text) => <Text label="Build log">{text || "Nothing has been logged."}</Text>}
    </Await>
  );
}

function Builds({ chosen }: { chosen?: string }) {
  const loaded = useLoad("", () => get<Build[]>("/builds"), { everyMs: 2000 });
  const shown = loaded.data?.find(({ id }) => id === chosen) ?? loaded.data?.[0];
  return (
    <Await loaded={loaded} what="the builds">
      {(builds) =>
        !shown ? (
          <Empty title="No builds yet">A build's log shows here while it runs, and afterwards.</Empty>
        ) : (
          <div class="split">
            <Table
              label="Builds"
              rows={builds}
              keyOf={({ id }) => id}
              columns={{
                Template: ({ id, template }) => (
                  <a href={`#/templates/${id}`} aria-current={id === shown.id}>
                    {template}
                  </a>
                ),
                State: ({ state }) => <Badge state={state} />,
                "Age#": ({ started_at }) => age(started_at),
              }}
            />
            <div>
              <Log build={shown} />
            </div>
          </div>
        )
      }
    </Await>
  );
}

export function Templates({ build }: { build?: string }) {
  const loaded = useLoad("", () => get<Template[]>("/templates"));
  const { mayWrite } = useViewer();
  return (
    <>
      <h1>Templates</h1>
      <Await loaded={loaded} what="the templates">
        {(templates) =>
          templates.length ? (
            <Table
              label="Templates"
              rows={templates}
              keyOf={(template) => template.build}
              columns={{
                Template: ({ name }) => name,
                Tags: ({ tags }) => tags.map((tag) => tag.name).join(", "),
                Size: ({ shape }) => shapeOf(shape),
                "Age#": ({ built_at }) => age(built_at),
                ...(mayWrite ? { Actions: (template: Template) => <Actions template={template} /> } : {}),
              }}
            />
          ) : (
            <Empty title="No templates of your own yet">
              Build one from a Dockerfile, an image or a sandbox with <code>forkling template build</code>.
            </Empty>
          )
        }
      </Await>
      <h2>Builds</h2>
      {mayWrite ? <Builds chosen={build} /> : <p class="muted">Build logs need a user's key.</p>}
      <h2>Built in</h2>
      <Table
        label="Built-in templates"
        rows={Object.entries(BUILT_IN)}
        keyOf={([name]) => name}
        columns={{
          Template: ([name]) => name,
          Holds: ([, holds]) => holds,
          ...(mayWrite ? { Actions: ([name]: [string, string]) => <Create template={name} /> } : {}),
        }}
      />
    </>
  );
}
