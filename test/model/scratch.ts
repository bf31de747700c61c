import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { expect, onTestFinished } from "vitest";
import { InputError } from "../../src/util/errors.ts";

/** Creates a directory with `files`, which is deleted when the current test ends. */
export function createTestDirectory(files: Record<string, string | object> = {}): string {
  const directory = mkdtempSync(join(tmpdir(), "dpwriter-"));
  onTestFinished(() => rmSync(directory, { recursive: true, force: true }));
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), toBuffer(content));
  }
  return directory;
}

export function editJson(file: string, edit): void {
  const json = JSON.parse(readFileSync(file, "utf8"));
  edit(json);
  writeFileSync(file, JSON.stringify(json));
}

/** Objects become JSON. */
export function toBuffer(content: string | object): Buffer {
  return Buffer.isBuffer(content)
    ? content
    : Buffer.from(typeof content === "string" ? content : JSON.stringify(content));
}

export async function expectInputError(job: Promise<unknown>, message: string | RegExp): Promise<void> {
  await expect(job).rejects.toThrow(message);
  await expect(job).rejects.toBeInstanceOf(InputError);
}
