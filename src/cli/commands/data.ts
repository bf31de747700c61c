import { type Command, InvalidArgumentError, Option } from "@commander-js/extra-typings";
import type { DataJobOptions, Inspection } from "../../index.ts";
import { SettingError } from "../../util/errors.ts";
import { type Api, runJob } from "../job.ts";
import { API_KEY_OPTION, DEVICE_OPTION, formatExamples, JSON_OPTION, parseModel } from "../options.ts";
import { formatBuildResult, formatEstimate, formatFilterResult, formatInspection } from "./data-text.ts";

const SOURCE_OPTIONS = {
  "--column <part=name...>": "map parts of a row to columns, such as instruction=Brief answer=Text; none omits a part",
  "--format <name>": "file format: jsonl, json, csv, tsv, xlsx, parquet, txt or wp_source (default: detected)",
  "--encoding <name>": "character encoding of text files, such as gb18030 (default: detected)",
  "--delimiter <text>": "field delimiter of a CSV file (default: detected)",
  "--sheet <name>": "name or number of the workbook sheet to read",
  "--split <name>": "split to read from a directory or hub data set, such as train",
  "--subset <name>": "subset to read from a hub data set",
  "--files <patterns...>": "glob patterns of the files to read from a directory or hub data set",
  "--verbatim": "keep chat template markup, and WritingPrompts' tags and spacing",
};
const INPUTS_HELP = "data files, directories or hub ids, or one config or recipe; then key.path=value overrides";
const OVERRIDE_PATTERN = /^[\w.-]+=/;

function parsePositiveInteger(text: string): number {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError("Expected a positive integer.");
  return Number(text);
}

export function addDataCommands(program: Command): void {
  const data = program
    .command("data")
    .description("Inspect data, build cold-start data, and select the RL prompts.")
    .addHelpText("after", formatExamples("data inspect stories.csv"));

  const inspect = data
    .command("inspect")
    .description("Show how a source is parsed: its columns, first rows, lengths and skipped rows.")
    .argument("<source>", "data file, directory or hub data set id")
    .option("--model <name>", "also show the tokens that this model or run would be trained on")
    .option("--limit <rows>", "maximum number of rows to list (default: 3, or 1000 with --json)", parsePositiveInteger)
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("data inspect stories.csv --column instruction=Brief answer=Text"))
    .action((path, { model, limit, ...flags }) =>
      runJob(
        flags,
        (report: Inspection) => formatInspection(report, limit),
        (api, job) => api.inspectData({ ...job, source: createSource(path, flags), model, limit }),
      ),
    );

  const build = data
    .command("build")
    .description("Build cold-start data: a teacher model adds a plan and reasoning to each prompt and answer.")
    .argument("<inputs...>", INPUTS_HELP)
    .option("--teacher <url or model>", "teacher: an OpenAI-compatible server as URL or URL#MODEL, or a local model")
    .option("--teacher-model <name>", "model to request, if the server has several")
    .option(...API_KEY_OPTION)
    .option("--sample <rows>", "number of rows to sample from each source", parsePositiveInteger)
    .option("--exclude <sources...>", "drop rows that contain a prompt of these evaluation sets")
    .option("--layout <name>", "response layout: plan+reasoning (default), plan, reasoning or answer")
    .option("-o, --output <directory>", "output directory (default: runs/NAME, after the first input)")
    .option(...DEVICE_OPTION)
    .option("--dry-run", "estimate the teacher's calls and tokens, then exit")
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("data build stories.csv --teacher http://localhost:8080/v1"))
    .action((inputs, flags) => {
      const { teacher, teacherModel, apiKeyEnv } = flags;
      const teacherSource = teacher && parseModel(teacher);
      const teacherServer = typeof teacherSource === "object" ? teacherSource : undefined;
      const settings = {
        [teacherServer ? "data.teacher.url" : "data.teacher"]: teacherServer?.url ?? teacher,
        "data.teacher.model": teacherModel ?? teacherServer?.model,
        "data.teacher.apiKeyEnv": apiKeyEnv,
        "data.exclude": flags.exclude,
        "format.layout": flags.layout,
        output: flags.output,
        device: flags.device,
      };
      if (teacher && !teacherServer && (teacherModel || apiKeyEnv)) {
        throw new SettingError(`--teacher-model and --api-key-env need a URL as --teacher; received ${teacher}`);
      }
      const getOptions = (api: Api): Promise<DataJobOptions> =>
        createJobOptions(api, "build", inputs, flags, settings, (sources) => ({ data: { sources } }));
      return flags.dryRun
        ? runJob(flags, formatEstimate, async (api, job) => api.estimateData({ ...job, ...(await getOptions(api)) }))
        : runJob(flags, formatBuildResult, async (api, job) => api.buildData({ ...job, ...(await getOptions(api)) }));
    });

  const filter = data
    .command("filter")
    .description("Select the RL prompts: those on which the cold-started model scores poorly.")
    .argument("<inputs...>", INPUTS_HELP)
    .option("--model <name>", "cold-started run to sample from (default: the config's)")
    .option("--samples <count>", "number of answers to sample per prompt (default: 4)", parsePositiveInteger)
    .option("-o, --output <directory>", "output directory (default: runs/NAME, after the input)")
    .option(...DEVICE_OPTION)
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("data filter prompts.csv --model runs/quickstart"))
    .action((inputs, { model, samples, device, ...flags }) => {
      const settings = { "data.filter.samples": samples, output: flags.output, device };
      const getOptions = (api: Api): Promise<DataJobOptions> =>
        createJobOptions(api, "filter", inputs, flags, settings, ([prompts, secondSource]) => {
          if (secondSource) throw new SettingError(`data filter takes one source; remove ${secondSource.path}`);
          return { data: { filter: { prompts } } };
        });
      return runJob(flags, formatFilterResult, async (api, job) =>
        api.filterData({ ...job, ...(await getOptions(api)), model }),
      );
    });

  for (const command of [inspect, build, filter]) {
    for (const [flag, text] of Object.entries(SOURCE_OPTIONS)) {
      command.addOption(new Option(flag, text).helpGroup("Source options:"));
    }
  }
}

type Flags = Record<string, unknown>;

const listDefinedEntries = (flags: Flags): [string, unknown][] =>
  Object.entries(flags).filter(([, value]) => value !== undefined);

/** Combines `path` with the source options in `flags`. The API validates their values. */
function createSource(path: string, flags: Flags): { path: string } {
  const { column, sheet, format, encoding, delimiter, split, subset, files, verbatim, sample } = flags;
  const columns = (column as string[] | undefined)?.map((pair) => {
    const [, part, name] = pair.match(/^(\w+)=(.+)$/s) ?? [];
    if (!part) throw new SettingError(`--column ${pair}: expected part=name, such as answer=Text`);
    return [part, name === "none" ? null : name];
  });
  const settings = {
    ...{ format, encoding, split, subset, files, verbatim, sample },
    columns: columns && Object.fromEntries(columns),
    delimiter: delimiter === "\\t" ? "\t" : delimiter,
    sheet: /^\d+$/.test(`${sheet}`) ? Number(sheet) : sheet,
  };
  return { path, ...Object.fromEntries(listDefinedEntries(settings)) };
}

/** Converts `settings` to overrides of the config in `inputs`, or else of the one that `createConfig` returns. */
async function createJobOptions(
  api: Api,
  command: "build" | "filter",
  inputs: string[],
  flags: Flags,
  settings: Flags,
  createConfig: (sources: { path: string }[]) => object,
): Promise<DataJobOptions> {
  const paths = inputs.filter((input) => !OVERRIDE_PATTERN.test(input));
  const overrides = [
    ...listDefinedEntries(settings).map(([key, value]) => `${key}=${JSON.stringify(value)}`),
    ...inputs.filter((input) => OVERRIDE_PATTERN.test(input)),
  ];
  if (paths.length === 0) throw new SettingError("Expected a data file or a config before the overrides");
  const sources = paths.map((path) => createSource(path, flags));
  const config = paths.find((path) => /\.ya?ml$/i.test(path) || api.listRecipes().includes(path));
  if (!config) {
    const output = await api.chooseDataOutput(command, paths);
    return { config: { output, ...createConfig(sources) }, overrides };
  }
  if (paths.length > 1 || Object.keys(sources[0]).length > 1) {
    throw new SettingError(`${config} names its own sources: set them, and how to read and sample them, in the config`);
  }
  return { config, overrides };
}
