import { type Command, Option } from "@commander-js/extra-typings";
import type { ExportOptions, ExportResult } from "../../index.ts";
import { runJob } from "../job.ts";
import { formatExamples, JSON_OPTION } from "../options.ts";
import { formatBytes } from "../text.ts";

const FORMATS = ["peft", "merged", "gguf"] as const;

export function addExportCommand(program: Command): void {
  program
    .command("export")
    .description("Export a model as a PEFT adapter, a merged Hugging Face model or a GGUF file.")
    .argument("<run>", "model to export: a run, checkpoint, PEFT adapter, model directory or hub id")
    .addOption(new Option("-f, --format <format>", "output format").choices(FORMATS).makeOptionMandatory())
    .option(
      "-t, --type <type>",
      "weight type: f32 (default), f16 or bf16 for merged; f16 (default), q8_0, q4_0, bf16 or f32 for gguf",
    )
    .option("-o, --output <directory>", "output directory (default: named after the run and the format)")
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("export runs/quickstart --format gguf --type q8_0"))
    .action((model, { format, type, output, ...flags }) =>
      runJob(flags, formatExportResult, (api, job) =>
        api.exportModel({ ...job, model, format, type: type as ExportOptions["type"], output }),
      ),
    );
}

function formatExportResult(result: ExportResult): string {
  const { output, base, checkpoint, files, type, roundingNote, bytes } = result;
  return [
    `Exported ${checkpoint ?? base} to ${output} (${type}, ${formatBytes(bytes)}).`,
    roundingNote,
    `Files: ${files.join(", ")}. README.md shows how to load it.`,
  ].join("\n");
}
