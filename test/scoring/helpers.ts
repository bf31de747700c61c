import { cp, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { localSchema } from "../../src/engine/local/settings.ts";
import { deviceSchema } from "../../src/util/device.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

export const local = {
  device: deviceSchema.parse(process.env.DPWRITER_TEST_DEVICE ?? "cpu"),
  backend: localSchema.shape.backend.parse(process.env.DPWRITER_TEST_BACKEND),
};
/** GPUs multiply in 16 bits. */
export const TOLERANCE = local.device === "cpu" ? 2e-5 : 5e-3;

export const getFixturePath = (name: string) => join(import.meta.dirname, "fixtures", name);
export const readFixture = async (name: string) => JSON.parse(await readFile(getFixturePath(name), "utf8"));

/** A copy of a fixture. An object is merged into the JSON file of that name, and a list replaces it. */
export async function createModelVariant(name: string, files: Record<string, object> = {}) {
  const directory = await createTemporaryDirectory();
  onTestFinished(() => rm(directory, { recursive: true }));
  await cp(getFixturePath(name), directory, { recursive: true });
  for (const [file, change] of Object.entries(files)) {
    const old = await readFixture(join(name, file)).catch(() => ({}));
    await writeFile(join(directory, file), JSON.stringify(Array.isArray(change) ? change : { ...old, ...change }));
  }
  return directory;
}

/** NaN if a value is missing on our side. */
export function computeMaxError(ours: ArrayLike<number>[], expected: number[][]) {
  return Math.max(...expected.flatMap((vector, i) => vector.map((value, j) => Math.abs(value - ours[i][j]))));
}
