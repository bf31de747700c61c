import { expect } from "vitest";
import { createProgram } from "../../src/cli/program.ts";
import { loadConfig } from "../../src/pipeline/config/load.ts";

export const listCommandTree = (command) => [command, ...command.commands.flatMap(listCommandTree)];

/** Asserts that `args` select a command and parse, and that a training command's config and overrides are valid. */
export async function parseWithoutRunning(args: string[]) {
  const program = createProgram();
  let parsedCommand: string[] = [];
  for (const command of listCommandTree(program)) {
    command.configureOutput({ writeOut() {}, writeErr() {} });
    if (command.commands.length === 0) command.action(() => (parsedCommand = [command.name(), ...command.args]));
  }
  const parsing = program.parseAsync(args, { from: "user" });
  if (args.includes("--help")) return expect(parsing).rejects.toMatchObject({ exitCode: 0 });
  await parsing;
  const [name, config, ...overrides] = parsedCommand;
  expect(args).toContain(name);
  // A shipped recipe substitutes for a config file that the reader would write.
  if (["run", "sft", "rl"].includes(name)) await loadConfig(config.endsWith(".yaml") ? "laptop" : config, overrides);
}
