// The guest's lasting JavaScript interpreter. Standard input is a socket to the agent, carrying framed JSON.
//
// Cells run as in a browser's console, which allows top-level await and declaring a name again.
"use strict";

const inspector = require("node:inspector");
const Module = require("node:module");
const net = require("node:net");
const path = require("node:path");
const { Readable } = require("node:stream");
const util = require("node:util");
const vm = require("node:vm");

const [MESSAGE, DATA, END, INTERRUPTIBLE] = [0, 3, 4, 255];
const HEADER = 5;
const CHUNK = 64 << 10;
const MAX_RESULT = 32 << 20;
const MAX_ERROR = 50_000;

const control = new net.Socket({ fd: 0 });
Object.defineProperty(process, "stdin", { value: Readable.from([]) });
const session = new inspector.Session();
session.connect();

// Modules are looked for from the working folder.
const origin = path.join(process.cwd(), "cell.js");
const importer = new Module(origin);
importer._compile("exports.load = (name, options) => import(name, options)", origin);
const hidden = { load: importer.exports.load };
Object.defineProperty(globalThis, "__forkling", { value: hidden });
globalThis.require = Module.createRequire(origin);

function send(kind, payload = Buffer.alloc(0)) {
  const header = Buffer.from([kind, 0, 0, 0, 0]);
  header.writeUInt32LE(payload.length, 1);
  control.write(Buffer.concat([header, payload]));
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
    interrupt = () => reject(new Error("Script execution was interrupted by `SIGINT`"));
    const request = { expression: rewriteImports(code), replMode: true, objectGroup: "cell" };
    hidden.start = () => {
      send(INTERRUPTIBLE);
      session.post("Runtime.evaluate", request, (error, answer) => (error ? reject(error) : resolve(answer)));
    };
    // Code that never yields can be interrupted only inside such a call.
    vm.runInThisContext("__forkling.start()", { breakOnSigint: true });
  });
}

async function run({ code, lasting_env, env = {} }) {
  Object.assign(process.env, lasting_env);
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  try {
    const { result, exceptionDetails } = await evaluate(code);
    if (exceptionDetails) throw valueOf(exceptionDetails.exception);
    if (result.type !== "undefined") publish(valueOf(result));
    return {};
  } catch (error) {
    return { error: describe(error) };
  } finally {
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    for (const [name, value] of before) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
  }
}

async function answer(evaluation) {
  // All of a cell's output must be in the pipes before its outcome is sent.
  for (const stream of [process.stdout, process.stderr]) {
    if (stream.writableLength) await new Promise((resolve) => stream.write("", resolve));
  }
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
