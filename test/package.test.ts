import { expect, test } from "vitest";
import { readPage } from "./cli/pages.ts";

// An alias replaces node-llama-cpp's own dependency only if their versions are equal: see docs/architecture.md.
test("the lock file has none of ggml's CUDA packages, only their aliases", () => {
  const { packages } = JSON.parse(readPage("package-lock.json"));
  const { version, optionalDependencies } = packages["node_modules/node-llama-cpp"];
  const cudaNames = Object.keys(optionalDependencies).filter((name) => name.includes("cuda"));
  const lockedPackages = Object.entries(packages).filter(([path]) => /@node-llama-cpp\/.*cuda/.test(path));
  const alias = { name: "@node-llama-cpp/linux-riscv64", version, cpu: ["riscv64"], optional: true };
  expect(lockedPackages).toMatchObject(cudaNames.map((name) => [`node_modules/${name}`, alias]));
});
