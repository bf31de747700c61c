import { expect, test } from "vitest";
import { createProgram } from "../../src/cli/program.ts";
import { listCommandTree, parseWithoutRunning } from "./commands.ts";
import { splitShellWords } from "./pages.ts";

const getCommandPath = (command) =>
  command.parent ? `${getCommandPath(command.parent)} ${command.name()}` : "dpwriter";

function renderHelp(command) {
  let help = "";
  command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
  return help;
}

const COMMANDS = listCommandTree(createProgram()).map((command) => [getCommandPath(command), command]);

test.each(COMMANDS)("%s describes itself, its arguments and its options", (_path, command) => {
  expect(command.description()).toMatch(/^[A-Z].*\.$/);
  // A description must not be a fragment that only makes sense after the flag's name or the previous description.
  const isIncomplete = ({ description }) =>
    !/^\S+ \S/.test(description) || /^(of|default:|the same) /.test(description);
  const parameters = [...command.registeredArguments, ...command.options];
  expect(parameters.filter(isIncomplete).map((parameter) => parameter.name())).toEqual([]);
});

test.each(COMMANDS)("%s has examples, and each parses", async (path, command) => {
  const examples = renderHelp(command).split("\nExamples:\n")[1]?.trim().split(/\n +/) ?? [];
  expect(examples).not.toEqual([]);
  for (const example of examples) {
    expect(example.slice(0, path.length)).toBe(path);
    await parseWithoutRunning(splitShellWords(example).slice(1));
  }
});
