// Installs missing packages and builds the studio's page, so that a fresh clone runs from src/. As `prepare`, it also
// compiles dist/, which is what the package ships.
import { execSync } from "node:child_process";
import { chmodSync, existsSync, globSync, rmSync, statSync } from "node:fs";

const getModifiedTime = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
// An outer `npm install --global` or `--dry-run` passes its flags on in the environment.
const runNpm = (command) => execSync(`npm ${command} --global=false --dry-run=false`, { stdio: ["ignore", 2, 2] });

// `prepare` also runs at the end of an install, which may have touched the lock file.
const isPreparing = process.env.npm_lifecycle_event === "prepare";
const isOutdated = getModifiedTime("node_modules/.package-lock.json") < getModifiedTime("package-lock.json");
if ((isOutdated && !isPreparing) || !existsSync("node_modules/vite")) {
  runNpm("ci --ignore-scripts --include=dev --no-audit --no-fund");
}

const sourceTime = Math.max(...globSync("src/**").map(getModifiedTime));
const isStale = (path) => getModifiedTime(path) < sourceTime;

// `npm link` and `npx` run an existing dist/, so it is kept up to date.
if (isPreparing || (existsSync("dist/cli") && isStale("dist/cli/main.js"))) {
  // The builds of deleted source files must not be packed.
  for (const path of globSync("dist/**/*.{js,d.ts}", { exclude: ["dist/studio/app/**"] })) rmSync(path);
  runNpm("run build");
  chmodSync("dist/cli/main.js", 0o755);
} else if (isStale("dist/studio/app/index.html")) {
  runNpm("run build:page");
}
