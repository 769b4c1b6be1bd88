// Browses, shows, downloads and uploads a sandbox's files.

import { useState } from "preact/hooks";
import { bytes } from "../format";
import { useLoad } from "../live";
import { Action, Await, DialogButton, Empty, Table, Text } from "../parts";
import { type Bytes, type Conversation, converse, DATA, END, list, type Message, ROOT } from "./agent";

const MAX_SHOWN = 1 << 20;
const MAX_COPIED = 256 << 20;
const TOO_LARGE = `Files over ${bytes(MAX_COPIED)} need \`forkling cp\`.`;
const PICTURES: Record<string, string> = {
  png: "png",
  jpg: "jpeg",
  jpeg: "jpeg",
  gif: "gif",
  svg: "svg+xml",
};

const request = (path: string, operation: Message): Message => ({
  type: "tree",
  path,
  owner: ROOT,
  operation,
});
const nameOf = (path: string): string => path.slice(path.lastIndexOf("/") + 1);
const folderOf = (path: string): string => path.slice(0, path.lastIndexOf("/")) || "/";
const isFolder = (entry: Message): boolean => (Number(entry.mode) & 0o170000) === 0o040000;

/** Stops once it has more than `limit` bytes. */
function read(sandbox: string, path: string, limit: number, signal?: AbortSignal): Promise<Blob> {
  const gather = async (conversation: Conversation): Promise<Blob> => {
    const parts: Bytes[] = [];
    for (let size = 0; size <= limit; ) {
      const { kind, payload } = await conversation.frame();
      if (kind === END) break;
      if (kind === DATA) parts.push(payload);
      size += payload.length;
    }
    // With a type of its own, a guest's file could be opened as a page of this origin.
    return new Blob(parts, { type: "application/octet-stream" });
  };
  return converse(sandbox, request(path, { type: "download" }), gather, signal);
}

function dataUrl(blob: Blob): Promise<string> {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.readAsDataURL(blob);
  });
}

function Contents({ sandbox, path }: { sandbox: string; path: string }) {
  const load = async (signal: AbortSignal): Promise<{ picture?: string; text?: string }> => {
    const blob = await read(sandbox, path, MAX_SHOWN, signal);
    const kind = PICTURES[path.slice(path.lastIndexOf(".") + 1).toLowerCase()];
    if (kind && blob.size <= MAX_SHOWN)
      return { picture: await dataUrl(new Blob([blob], { type: `image/${kind}` })) };
    const text = await blob.slice(0, MAX_SHOWN).text();
    return text.includes("\0")
      ? {}
      : { text: blob.size > MAX_SHOWN ? `${text}\n[Download it for the rest.]` : text };
  };
  const download = async (): Promise<string> => {
    const blob = await read(sandbox, path, MAX_COPIED);
    if (blob.size > MAX_COPIED) throw new Error(TOO_LARGE);
    const link = Object.assign(document.createElement("a"), {
      href: URL.createObjectURL(blob),
      download: nameOf(path),
    });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    return `Downloaded ${nameOf(path)}.`;
  };
  return (
    <div>
      <div class="row title">
        <h3>{nameOf(path)}</h3>
        <Action run={download}>Download</Action>
      </div>
      <Await loaded={useLoad(path, load, { live: false })} what="the file">
        {({ picture, text }) =>
          picture ? (
            <img class="picture" src={picture} alt={nameOf(path)} />
          ) : text === undefined ? (
            <Empty title="It is not text">Download it to look at it.</Empty>
          ) : (
            <Text label="Contents">{text || "[The file is empty.]"}</Text>
          )
        }
      </Await>
    </div>
  );
}

export function Files({ sandbox }: { sandbox: string }) {
  const [folder, setFolder] = useState("/");
  const [file, setFile] = useState("");
  const walk = request(folder, { type: "walk", depth: 1 });
  const loaded = useLoad(folder, (signal) => list(sandbox, walk, "details", signal), { live: false });
  const enter = (path: string): void => {
    setFolder(path);
    setFile("");
    if (path === folder) loaded.retry();
  };
  const upload = async (fields: FormData): Promise<string> => {
    const chosen = fields.get("file") as File;
    if (chosen.size > MAX_COPIED) throw new Error(TOO_LARGE);
    const data = new Uint8Array(await chosen.arrayBuffer());
    const path = `${folder.replace(/\/$/, "")}/${chosen.name}`;
    await converse(sandbox, request(path, { type: "upload", metadata: {} }), (conversation) => {
      conversation.write(data);
      conversation.send(END);
      return conversation.reply("details");
    });
    loaded.retry();
    return `Uploaded ${path}.`;
  };
  const opener = (entry: Message) => (
    <button
      type="button"
      class="link"
      onClick={() => (isFolder(entry) ? enter : setFile)(String(entry.path))}
    >
      {nameOf(String(entry.path)) + (isFolder(entry) ? "/" : "")}
    </button>
  );
  return (
    <>
      <div class="row title">
        <form
          class="row"
          onSubmit={(event) => {
            event.preventDefault();
            enter(String(new FormData(event.currentTarget).get("folder")).replace(/(.)\/+$/, "$1") || "/");
          }}
        >
          <button type="button" onClick={() => enter(folderOf(folder))}>
            Up
          </button>
          <input key={folder} name="folder" aria-label="Folder" defaultValue={folder} />
          <button type="submit">Go</button>
        </form>
        <DialogButton button="Upload" title={`Upload to ${folder}`} confirm="Upload" run={upload}>
          <label>
            A file, which replaces one of the same name <input type="file" name="file" required />
          </label>
        </DialogButton>
      </div>
      <div class="split even">
        <div>
          <Await loaded={loaded} what="the folder">
            {(entries) =>
              entries.length ? (
                <Table
                  label="Files"
                  rows={entries}
                  keyOf={(entry) => String(entry.path)}
                  columns={{
                    Name: opener,
                    Owner: (entry) => String(entry.owner),
                    "Size#": (entry) => (isFolder(entry) ? "" : bytes(Number(entry.size))),
                  }}
                />
              ) : (
                <Empty title="This folder is empty">Upload a file, or go up.</Empty>
              )
            }
          </Await>
        </div>
        {file && <Contents sandbox={sandbox} path={file} />}
      </div>
    </>
  );
}
