// Bundles the page into `page/` of the working folder, whose `node_modules` has the libraries. server/build.rs runs it.

import { copyFileSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";

const source = (name) => fileURLToPath(new URL(`src/${name}`, import.meta.url));
const libraries = resolve("node_modules");
const esbuild = createRequire(resolve("package.json"))("esbuild");

rmSync("page", { recursive: true, force: true });
const { metafile } = await esbuild.build({
  entryPoints: [source("main.tsx")],
  outdir: "page",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  metafile: true,
  nodePaths: [libraries],
});
for (const name of ["index.html", "icon.svg"]) copyFileSync(source(name), `page/${name}`);

const packageOf = (input) => input.match(/node_modules\/((@[^/]+\/)?[^/]+)/)?.[1];
const licences = [...new Set(Object.keys(metafile.inputs).map(packageOf))].filter(Boolean).map((name) => {
  const file = readdirSync(`${libraries}/${name}`).find((file) => /^licen[cs]e/i.test(file));
  return `${name}\n\n${readFileSync(`${libraries}/${name}/${file}`, "utf8")}`;
});
writeFileSync("page/licences.txt", licences.join("\n\n"));
