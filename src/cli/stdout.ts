import { fstatSync, writeFileSync } from "node:fs";
import { getErrorMessage } from "../util/errors.ts";

/** Throws unless all of `text` reaches a redirected file. `process.stdout` ignores a short write to one. */
export function writeStdout(text: string): void {
  if (!fstatSync(process.stdout.fd).isFile()) return void process.stdout.write(text);
  try {
    writeFileSync(process.stdout.fd, text);
  } catch (cause) {
    throw new Error(describeStdoutError(cause), { cause });
  }
}

export function describeStdoutError(error: unknown): string {
  return `The output could not be written to stdout: ${getErrorMessage(error)}`;
}
