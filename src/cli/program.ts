// Commands import the API only when they run, so that --help starts quickly.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Command } from "@commander-js/extra-typings";
import { PACKAGE_ROOT } from "../util/package.ts";
import { addCompareCommand } from "./commands/compare.ts";
import { addDataCommands } from "./commands/data.ts";
import { addDiversityCommand } from "./commands/diversity.ts";
import { addDoctorCommand } from "./commands/doctor.ts";
import { addEvalCommand } from "./commands/eval.ts";
import { addExportCommand } from "./commands/export.ts";
import { addStudioCommand } from "./commands/studio.ts";
import { addTrainCommands } from "./commands/train.ts";
import { addWriteCommand } from "./commands/write.ts";
import { formatExamples } from "./options.ts";
import { writeStdout } from "./stdout.ts";

export function createProgram(): Command {
  const { version, description } = JSON.parse(readFileSync(join(PACKAGE_ROOT, "package.json"), "utf8"));
  const program = new Command("dpwriter")
    .description(description)
    .version(version)
    .configureOutput({ writeOut: writeStdout })
    .configureHelp({ subcommandTerm: (command) => command.name() })
    .exitOverride()
    .showHelpAfterError("Add --help to list the command's arguments and options.")
    .addHelpText(
      "after",
      formatExamples("run quickstart", 'write "Write a toast." --model runs/quickstart', "eval --help"),
    );
  addTrainCommands(program);
  addWriteCommand(program);
  addStudioCommand(program);
  addDataCommands(program);
  addDiversityCommand(program);
  addEvalCommand(program);
  addCompareCommand(program);
  addExportCommand(program);
  addDoctorCommand(program);
  return program;
}
