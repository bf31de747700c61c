#!/usr/bin/env node
import { CommanderError } from "@commander-js/extra-typings";
import { getErrorMessage } from "../util/errors.ts";
import { createProgram } from "./program.ts";
import { describeStdoutError } from "./stdout.ts";
import { stripControlCharacters } from "./text.ts";

process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  // A reader that closes the pipe early, such as `head`, does not change the exit code.
  if (error.code === "EPIPE") process.exit();
  console.error(`dpwriter: ${describeStdoutError(error)}`);
  process.exit(1);
});

try {
  await createProgram().parseAsync();
} catch (error) {
  if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : 2;
  else {
    const { name, stack } = error as Error;
    console.error(process.env.DPWRITER_DEBUG ? stack : `dpwriter: ${stripControlCharacters(getErrorMessage(error))}`);
    process.exitCode = { InputError: 2, Interrupted: 130 }[name] ?? 1;
  }
}
