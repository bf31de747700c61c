import type { Command } from "@commander-js/extra-typings";
import type { DiversityResult } from "../../index.ts";
import { SettingError } from "../../util/errors.ts";
import { runJob } from "../job.ts";
import {
  DEVICE_OPTION,
  EQUIVALENCE_TESTS,
  formatExamples,
  haveDifferentOrigins,
  JSON_OPTION,
  parseDeviceOption,
  parseEquivalence,
  parseModel,
} from "../options.ts";
import { addMetricValues, formatMetricTable } from "./eval-text.ts";

export function addDiversityCommand(program: Command): void {
  program
    .command("diversity")
    .description("Measure the diversity of the answers to each prompt in a file.")
    .argument("<file>", "data file with a prompt and one or more answers per row, or the output of write")
    .option("--prompt <column>", "column that contains the prompts (default: detected)")
    .option("--answer <column>", "column that contains the answers (default: detected)")
    .option("--encoding <name>", "character encoding of a text file (default: detected)")
    .option("--embedder [model]", "also compute Emb, with the paper's embedder or this hub id, directory or URL#MODEL")
    .option("--equivalence <test>", `also count equivalence classes, with the test ${EQUIVALENCE_TESTS}`)
    .option("--key-env <variable>", "environment variable with the API key of both servers, if they have one origin")
    .option("--embedder-key-env <variable>", "environment variable with the API key of --embedder")
    .option("--equivalence-key-env <variable>", "environment variable with the API key of --equivalence judge:URL")
    .option(...DEVICE_OPTION)
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("diversity answers.jsonl --embedder"))
    .action((path, flags) =>
      runJob(flags, formatDiversity, async (api, job) => {
        const { embedder, keyEnv, embedderKeyEnv = keyEnv, equivalenceKeyEnv = keyEnv } = flags;
        if (keyEnv !== undefined && haveDifferentOrigins(embedder, flags.equivalence)) {
          throw new SettingError(
            "--key-env is ambiguous, because --embedder and --equivalence have different origins: " +
              "use --embedder-key-env and --equivalence-key-env",
          );
        }
        const result = await api.diversity({
          ...job,
          local: await parseDeviceOption(flags.device),
          texts: { path, encoding: flags.encoding, columns: { instruction: flags.prompt, answer: flags.answer } },
          embedder: embedder === true ? api.DEFAULT_EMBEDDER : embedder && parseModel(embedder, embedderKeyEnv),
          equivalence: parseEquivalence(api, flags.equivalence, equivalenceKeyEnv),
        });
        return addMetricValues(result);
      }),
    );
}

function formatDiversity({ prompts, answers, metrics, setup }: DiversityResult): string {
  const hint = setup.embedder ? "" : "\nFor Emb, add --embedder; for the number of classes, --equivalence embedding.";
  return `${answers} answers to ${prompts} prompt${prompts > 1 ? "s" : ""}\n\n${formatMetricTable(metrics, setup, prompts)}${hint}`;
}
