// The main paths through E2B's JavaScript SDKs. `main.rs` starts the daemon and runs this.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { CommandExitError, Sandbox, Template, waitForPort } from "e2b";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/, `${name} must point at a local daemon`);
}

test("commands, input, terminals and files", async (t) => {
  const sandbox = await Sandbox.create({ envs: { COLOUR: "red" } });
  t.after(() => sandbox.kill());
  assert.equal((await sandbox.commands.run("echo $COLOUR $USER")).stdout, "red user\n");
  await assert.rejects(sandbox.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);

  const reader = await sandbox.commands.run("head -n 1", { background: true, stdin: true });
  await sandbox.commands.sendStdin(reader.pid, "typed\n");
  assert.equal((await reader.wait()).stdout, "typed\n");

  let shown = "";
  const terminal = await sandbox.pty.create({ cols: 97, rows: 31, onData: (bytes) => (shown += Buffer.from(bytes)) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /31 97/);

  await sandbox.files.write("folder/ü.txt", "grüß");
  assert.equal(await sandbox.files.read("/home/user/folder/ü.txt"), "grüß");
  assert.deepEqual((await sandbox.files.list("folder")).map((entry) => entry.name), ["ü.txt"]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("folder/ü.txt"))).text(), "grüß");

  const sleeper = await sandbox.commands.run("sleep 1d", { background: true });
  await sandbox.kill();
  await assert.rejects(sleeper.wait(), /sandbox was killed/);
});

test("code keeps its state through pause, fork and snapshot", async (t) => {
  const sandbox = await Interpreter.create({ metadata: { language: "javascript" } });
  t.after(() => sandbox.kill());
  assert.deepEqual((await sandbox.runCode("x = 41; print('set')")).logs.stdout, ["set\n"]);
  assert.equal((await sandbox.runCode("1 / 0")).error.name, "ZeroDivisionError");
  const snapshot = await sandbox.createSnapshot();
  await sandbox.pause();
  const listed = await Sandbox.list({ query: { metadata: { language: "javascript" }, state: ["paused"] } }).nextItems();
  assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);

  const copies = [...(await sandbox.fork()), await Interpreter.create(snapshot.snapshotId), await sandbox.connect()];
  for (const copy of copies) {
    assert.equal((await copy.runCode("x += 1; x")).text, "42");
    await copy.kill();
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);
});

test("a template is built on the default one, with files and a server", async (t) => {
  const template = Template()
    .fromTemplate("base")
    .copy("package.json", "site/")
    .setStartCmd("python3 -m http.server -d site 8000", waitForPort(8000));
  await Template.build(template, "site-js", { memoryMB: 256 });
  assert.equal(await Template.exists("site-js"), true);
  const sandbox = await Sandbox.create("site-js");
  t.after(() => sandbox.kill());
  assert.match((await sandbox.commands.run("curl -s localhost:8000/package.json")).stdout, /"e2b"/);
});
