// The guest's lasting JavaScript or TypeScript interpreter. Standard input is a socket to the agent, carrying framed JSON.
//
// Cells run as in a browser's console, which allows top-level await and declaring a name again.
"use strict";

const { spawnSync } = require("node:child_process");
const crypto = require("node:crypto");
const fs = require("node:fs");
const inspector = require("node:inspector");
const Module = require("node:module");
const net = require("node:net");
const path = require("node:path");
const { Readable, Writable } = require("node:stream");
const util = require("node:util");
const vm = require("node:vm");

const [MESSAGE, DATA, END, INTERRUPTIBLE] = [0, 3, 4, 255];
const HEADER = 5;
const CHUNK = 64 << 10;
const MAX_RESULT = 32 << 20;
const MAX_ERROR = 50_000;
const INTERRUPTED = "ERR_SCRIPT_EXECUTION_INTERRUPTED";
const SETTLE_MS = 50;

const control = new net.Socket({ fd: 0 });
Object.defineProperty(process, "stdin", { value: Readable.from([]) });

// An interrupt in the middle of a stream's write would leave it waiting for ever, so nothing here has state.
function writeAll(fd, bytes) {
  for (let done = 0; done < bytes.length; ) {
    try {
      done += fs.writeSync(fd, bytes, done);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      hidden.sleep(1);
    }
  }
}

for (const [name, fd] of Object.entries({ stdout: 1, stderr: 2 })) {
  const write = (chunk, ...rest) => {
    writeAll(fd, Buffer.from(chunk, typeof rest[0] === "string" ? rest[0] : undefined));
    if (typeof rest.at(-1) === "function") process.nextTick(rest.at(-1));
    return true;
  };
  Object.defineProperty(process, name, { value: Object.assign(new Writable({ write }), { fd, write }) });
}

// V8's generator cannot be reseeded, so Math.random draws on the kernel's.
const urandom = fs.openSync("/dev/urandom", "r");
const words = new Uint32Array(1024);
let used = words.length;
Math.random = function random() {
  if (used === words.length) {
    fs.readSync(urandom, words);
    used = 0;
  }
  used += 2;
  return ((words[used - 2] >>> 5) * 2 ** 26 + (words[used - 1] >>> 6)) / 2 ** 53;
};

// Throws away the random bytes that were drawn before a fork. Node holds those of 128 UUIDs and 1,024 integers.
function discardRandomBytes() {
  used = words.length;
  for (let count = 0; count < 128; count++) crypto.randomUUID();
  for (let count = 0; count < 1024; count++) crypto.randomInt(2);
}
process.on("SIGURG", discardRandomBytes);

const session = new inspector.Session();
session.connect();

// Modules are looked for from the working folder.
const origin = path.join(process.cwd(), "cell.js");
const importer = new Module(origin);
importer._compile("exports.load = (name, options) => import(name, options)", origin);
const hidden = {
  load: importer.exports.load,
  sleep: (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms),
};
Object.defineProperty(globalThis, "__forkling", { value: hidden });
globalThis.require = Module.createRequire(origin);

function send(kind, payload = Buffer.alloc(0)) {
  const header = Buffer.from([kind, 0, 0, 0, 0]);
  header.writeUInt32LE(payload.length, 1);
  writeAll(0, Buffer.concat([header, payload]));
}

// Comments and strings are matched too, so that nothing inside them is taken for an import.
const IMPORTS = new RegExp(
  [
    /\/\/.*|\/\*[^]*?\*\/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`(?:\\[^]|[^`\\])*`/,
    /(?<![.\w$])import\b\s*(?:([\w$\s,{}*]+?)\s*from\s*)?("[^"\n]*"|'[^'\n]*')/,
    /(?<![.\w$])(import)(?=\s*\()/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// A console has no import statement, and no module for import() to start from.
function rewriteImports(code) {
  return code.replace(IMPORTS, (text, clause = "", source, call) => {
    if (!source) return call ? "__forkling.load" : text;
    const load = `await __forkling.load(${source})`;
    const [first, whole, named] = [/^([\w$]+)/, /\*\s*as\s+([\w$]+)/, /\{([^}]*)\}/].map(
      (pattern) => clause.match(pattern)?.[1],
    );
    const names = [first && `default: ${first}`, named?.replace(/\s+as\s+/g, ": ")].filter(Boolean);
    return `var {${names}} = ${load}${whole ? `, ${whole} = ${load}` : ""};`;
  });
}

// An import that this cell does not use may be meant for a later one.
const ESBUILD = ["--loader=ts", "--log-level=error", '--tsconfig-raw={"compilerOptions":{"verbatimModuleSyntax":true}}'];

// Types are not checked.
function withoutTypes(input) {
  const { error, status, stdout, stderr } = spawnSync("esbuild", ESBUILD, { input, encoding: "utf8", maxBuffer: Infinity });
  if (error) throw error;
  if (status !== 0) throw new SyntaxError(stderr.trim());
  return stdout;
}
const compile = process.argv.includes("--typescript") ? withoutTypes : (code) => code;

// The value that the inspector's description stands for.
function valueOf({ objectId, value, unserializableValue }) {
  session.post("Runtime.evaluate", { expression: "__forkling", objectGroup: "cell" }, (_, { result }) =>
    session.post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this.value = value }",
      arguments: [{ objectId, value, unserializableValue }],
    }),
  );
  return hidden.value;
}

function publish(value) {
  const result = { is_main_result: true, text: typeof value === "string" ? value : util.inspect(value) };
  if (Array.isArray(value) || value?.constructor === Object) result.json = value;
  let bytes;
  try {
    bytes = Buffer.from(JSON.stringify(result));
  } catch {
    // It has a cycle or a BigInt.
    bytes = Buffer.from(JSON.stringify({ ...result, json: undefined }));
  }
  if (bytes.length > MAX_RESULT) throw new RangeError("a result may take 32 MiB");
  for (let start = 0; start < bytes.length; start += CHUNK) send(DATA, bytes.subarray(start, start + CHUNK));
  send(END);
}

function describe(error) {
  // The trip through UTF-8 replaces lone surrogates.
  const clip = (text) => Buffer.from(String(text).slice(0, MAX_ERROR)).toString();
  if (!util.types.isNativeError(error)) {
    return { name: "Error", value: clip(typeof error === "string" ? error : util.inspect(error)), traceback: "" };
  }
  const traceback = String(error.stack).split(/\n +at .*(?:node:inspector|node:vm|\/interpreter\.js)/)[0];
  return { name: clip(error.name), value: clip(error.message), traceback: clip(traceback) };
}

let interrupt = () => {};
process.on("SIGINT", () => interrupt());
// What a cell left running must not take the variables with it.
process.on("uncaughtException", (error) => console.error(error));

function evaluate(code) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("the cell was interrupted"), { code: INTERRUPTED }));
    // The inspector may swallow an interrupt that comes before the cell's own code runs.
    hidden.begin = () => send(INTERRUPTIBLE);
    const expression = `__forkling.begin();${rewriteImports(code)}`;
    const request = { expression, replMode: true, objectGroup: "cell" };
    hidden.start = () =>
      session.post("Runtime.evaluate", request, (error, answer) => (error ? reject(error) : resolve(answer)));
    // Code that never yields can be interrupted only inside such a call.
    vm.runInThisContext("__forkling.start()", { breakOnSigint: true });
    // Node loses a signal that comes just as the call returns.
    send(INTERRUPTIBLE);
  });
}

// The signal that Node lost is kept for its next interruptible call, which must not be the next cell.
async function absorbSignals() {
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  try {
    vm.runInThisContext(`__forkling.sleep(${SETTLE_MS})`, { breakOnSigint: true });
  } catch (error) {
    if (error.code === INTERRUPTED) await absorbSignals();
  }
}

async function run({ code, reseed, lasting_env, env = {} }) {
  if (reseed) discardRandomBytes();
  Object.assign(process.env, lasting_env);
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  try {
    const { result, exceptionDetails } = await evaluate(compile(code));
    if (exceptionDetails) throw valueOf(exceptionDetails.exception);
    if (result.type !== "undefined") publish(valueOf(result));
    return {};
  } catch (error) {
    if (error?.code === INTERRUPTED) await absorbSignals();
    return { error: describe(error) };
  } finally {
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    for (const [name, value] of before) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
  }
}

function answer(evaluation) {
  send(MESSAGE, Buffer.from(JSON.stringify({ evaluation })));
}

let received = Buffer.alloc(0);
control.on("data", (bytes) => {
  received = Buffer.concat([received, bytes]);
  if (received.length < HEADER || received.length < HEADER + received.readUInt32LE(1)) return;
  const cell = JSON.parse(received.subarray(HEADER));
  received = Buffer.alloc(0);
  run(cell).then(answer);
});
control.on("close", () => process.exit());
answer({});
