import { readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { createTestDirectory } from "../model/scratch.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig } from "../tiny-task.ts";

export const local = { device: "cpu", threads: 1 } as const;

export const readText = (...segments: string[]) => readFileSync(join(...segments), "utf8");

export const createSftConfig = (sft = {}, overrides = {}) =>
  createTinyConfig({
    rl: undefined,
    sft: { batchSize: 1, steps: 2, schedule: "constant", warmup: 0, ...sft },
    ...overrides,
  });

/** Zeroes one 4 KiB block, by default the one in the middle of the file. */
export function zeroBlock(path: string, blockIndex = Math.floor(statSync(path).size / 8192)) {
  writeFileSync(path, readFileSync(path).fill(0, 4096 * blockIndex, 4096 * (blockIndex + 1)));
}

/** Writes the weights of `seed`, with the same file sizes and mtimes for every seed. */
export async function writeModelWithFixedMtime(directory: string, seed: number) {
  await writeTinyModel({ directory, seed });
  for (const name of ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]) {
    utimesSync(join(directory, name), 1, 1);
  }
  return directory;
}

/** Makes a new directory with `files` the working directory of the current test. */
export function enterScratchDirectory(files = {}) {
  const previous = process.cwd();
  process.chdir(createTestDirectory(files));
  onTestFinished(() => process.chdir(previous));
}
