import { readdirSync, statSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";
import { expect, test, vi } from "vitest";
import { writeSafetensors } from "../../src/model/safetensors/tensors.ts";
import { saveCheckpoint } from "../../src/run/checkpoints.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

const calls = vi.hoisted(() => []);
vi.mock("node:fs/promises", async (original) => {
  const fs = await original<typeof import("node:fs/promises")>();
  return {
    ...fs,
    rename: (from, to) => calls.push(["rename", from]) && fs.rename(from, to),
    async open(path, flags) {
      const handle = await fs.open(path, flags);
      const sync = handle.sync.bind(handle);
      return Object.assign(handle, { sync: () => calls.push(["sync", path]) && sync() });
    },
  };
});

const trainer = { save: async (directory) => writeFileSync(join(directory, "weights"), "w") };

test("a checkpoint is synced before it is renamed, and renamed before the previous one is deleted", async () => {
  const directory = await createTemporaryDirectory();
  await saveCheckpoint(directory, trainer, { step: 1 }, 1);
  calls.length = 0;
  await saveCheckpoint(directory, trainer, { step: 2 }, 1);
  expect(calls.map(([call, path]) => `${call} ${relative(directory, path) || "."}`)).toEqual([
    "sync .partial/checkpoint.json",
    "sync .partial/weights",
    "sync .partial",
    "rename .partial",
    "sync .",
    "rename step-000001",
  ]);
  expect(readdirSync(directory)).toEqual(["step-000002"]);
});

test("a full disk leaves the only checkpoint in place", async () => {
  const directory = await createTemporaryDirectory();
  await saveCheckpoint(directory, trainer, { step: 1 }, 1);
  const failingTrainer = {
    save: (directory) => trainer.save(directory).then(() => Promise.reject(new Error("ENOSPC"))),
  };
  await expect(saveCheckpoint(directory, failingTrainer, { step: 2 }, 1)).rejects.toThrow(
    "could not be saved (ENOSPC)",
  );
  expect(readdirSync(directory)).toEqual(["step-000001"]);
});

test("each tensor is written before the next is fetched", async () => {
  const file = join(await createTemporaryDirectory(), "t.safetensors");
  const sizes = [];
  const data = () => sizes.push(statSync(file).size) && new Float32Array(100);
  await writeSafetensors(
    file,
    ["a", "b", "c"].map((name) => ({ name, shape: [100], data })),
  );
  expect(sizes.map((size) => size - sizes[0])).toEqual([0, 400, 800]);
});
