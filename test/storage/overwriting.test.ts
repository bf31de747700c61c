import { appendFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { buildData, compare, evaluate, exportModel, filterData, loadConfig, run, writeAll } from "../../src/index.ts";
import { chooseDataOutput } from "../../src/pipeline/data-output.ts";
import { readMetrics } from "../../src/run/metrics.ts";
import { isTornLine } from "../../src/util/lines.ts";
import { setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTestDirectory, editJson, expectInputError } from "../model/scratch.ts";
import { copyReleasedRuns } from "../run/released-runs.ts";
import { createTinyConfig, getTinyRun, getTinyTask } from "../tiny-task.ts";
import { createSftConfig, enterScratchDirectory, readText } from "./helpers.ts";

describe("export", () => {
  test("gives each run a default output of its own, and reuses it", async () => {
    enterScratchDirectory();
    const models = ["runs/grpo/0", "runs/dpwriter/0", "other/runs/grpo/0"];
    for (const [seed, output] of models.entries()) await run({ config: await createSftConfig({}, { output, seed }) });
    const names = [];
    for (const model of [...models, ...models])
      names.push(basename((await exportModel({ model, format: "peft" })).output));
    const expected = ["grpo-0-peft", "dpwriter-0-peft", "grpo-0-peft-2"];
    expect(names).toEqual([...expected, ...expected]);
  });

  test("replaces neither another model's export, an edited one, nor one without a record", async () => {
    const [root, output] = [copyReleasedRuns(), createTestDirectory()];
    const exportRun = (name) => exportModel({ model: join(root, name), format: "gguf", output });
    await exportRun("lora");
    await expectInputError(exportRun("full"), "another source");
    appendFileSync(join(output, "Modelfile"), "PARAMETER top_k 5\n");
    await expectInputError(exportRun("lora"), "Modelfile was edited");
    editJson(join(output, "dpwriter.json"), (record) => delete record.checksums);
    await expectInputError(exportRun("lora"), "has no record");
    expect(readText(output, "Modelfile")).toContain("top_k 5");
  });
});

test("compare replaces only its own unedited report of the same runs", async () => {
  const root = copyReleasedRuns();
  enterScratchDirectory({ "notes.html": "<p>Mine</p>" });
  const compareRuns = async (names, report) =>
    basename((await compare({ runs: names.map((name) => join(root, name)), report })).report);
  expect(await compareRuns(["lora", "full"], true)).toBe("comparison.html");
  expect(await compareRuns(["full", "lora"], true)).toBe("comparison.html");
  expect(await compareRuns(["lora"], true)).toBe("comparison-2.html");
  await expectInputError(compareRuns(["full"], "comparison.html"), "another source");
  await expectInputError(compareRuns(["full"], "notes.html"), "has no record");
  appendFileSync("comparison-2.html", "<p>Mine</p>");
  await expectInputError(compareRuns(["lora"], "comparison-2.html"), "was edited");
  expect(await compareRuns(["lora"], true)).toBe("comparison-3.html");
});

describe("evaluate", () => {
  const createOptions = (server) =>
    ({
      benchmark: "custom",
      prompts: "prompts.txt",
      model: server.settings({ model: "model.gguf" }),
      samples: 2,
      embedder: false,
    }) as const;

  test("gives two servers' models of one name a default output each", async () => {
    enterScratchDirectory({ "prompts.txt": "Write a poem.\n" });
    const servers = [await setUpMockServer(() => "rain"), await setUpMockServer(() => "sun")];
    const names = [];
    for (const server of [...servers, ...servers]) names.push(basename((await evaluate(createOptions(server))).output));
    expect(names).toEqual(["model.gguf", "model.gguf-2", "model.gguf", "model.gguf-2"]);
  });

  test("keeps an edited file of a result that is otherwise the same", async () => {
    enterScratchDirectory({ "prompts.txt": "Write a poem.\n" });
    const options = createOptions(await setUpMockServer(() => "rain"));
    const { output } = await evaluate(options);
    writeFileSync(join(output, "eval/custom/samples.jsonl"), "edited");
    await evaluate(options);
    expect(readText(output, "eval/custom/earlier-1/samples.jsonl")).toBe("edited");
  });
});

describe("a run's config.yaml", () => {
  test("follows the settings until it is edited", async () => {
    const config = await createSftConfig({ steps: 1 });
    const path = join(config.output, "config.yaml");
    await run({ config });
    await run({ config, overrides: ["sft.steps=2"] });
    expect((await loadConfig(path)).sft.steps).toBe(2);
    const edited = readText(path).replace("steps: 2", "steps: 3 # one more");
    writeFileSync(path, edited);
    await run({ config: path });
    await run({ config, overrides: ["sft.steps=4"] });
    expect(readText(path)).toBe(edited);
  });

  test("of release 0.1.0 is backed up before it is replaced", async () => {
    const path = join(copyReleasedRuns(), "lora/config.yaml");
    const expected = readText(path);
    await run({ config: path, overrides: ["rl.saveEvery=5"] });
    expect(readText(path, "../config.earlier.yaml")).toBe(expected);
    expect((await loadConfig(path)).rl.saveEvery).toBe(5);
  });
});

describe("data files", () => {
  const FILES = {
    "a/stories.csv": "prompt,answer\nWrite on rain.,It fell.\n",
    "b/stories.csv": "prompt,answer\nWrite on sun.,It shone.\n",
  };
  const build = (sources, output = "runs/stories") =>
    buildData({ config: { output, format: { layout: "answer" }, data: { sources } } });

  test("are built again when a source changes or is added, but not from other sources", async () => {
    enterScratchDirectory(FILES);
    await build("a/stories.csv");
    await expectInputError(build("b/stories.csv"), "another source");
    expect(await chooseDataOutput("build", ["a/stories.csv"])).toBe(join("runs", "stories"));
    expect(await chooseDataOutput("build", ["b/stories.csv"])).toBe(join("runs", "stories-2"));
    appendFileSync("a/stories.csv", "Describe a harbour.,Boats.\n");
    renameSync("runs/stories", "moved");
    expect((await build(["a/stories.csv", "b/stories.csv"], "moved")).rows).toBe(3);
  });

  test("keep an edit", async () => {
    enterScratchDirectory(FILES);
    const { file } = await build("a/stories.csv");
    const edited = readText(file).replace("fell", "poured");
    writeFileSync(file, edited);
    appendFileSync("a/stories.csv", "Describe a harbour.,Boats.\n");
    await expectInputError(build("a/stories.csv"), "was edited");
    expect(readText(file)).toBe(edited);
  });

  test("with no provenance, as release 0.1.0 wrote them, are backed up", async () => {
    enterScratchDirectory(FILES);
    const expected = readText((await build("a/stories.csv")).file);
    rmSync("runs/stories/data/outputs.json");
    await build("b/stories.csv");
    expect(readText("runs/stories/data/cold-start.earlier.jsonl")).toBe(expected);
  });

  test("keep an edit of the filtered prompts when the filter is run again", async () => {
    const data = { filter: { prompts: (await getTinyTask()).prompts } };
    const config = await createTinyConfig({ model: await getTinyRun(), sft: undefined, data });
    const quality = ({ prompt }) => prompt.instruction.length;
    const { file } = await filterData({ config, quality });
    appendFileSync(file, '{"instruction":"Mine."}\n');
    await filterData({ config, quality });
    await expectInputError(filterData({ config, quality: (item) => -quality(item) }), "was edited");
    expect(readText(file)).toContain("Mine.");
  });
});

describe("the last line of a JSONL file", () => {
  test("is torn if it is any proper prefix of a row", async () => {
    const property = fc.property(fc.dictionary(fc.string(), fc.jsonValue({ maxDepth: 2 })), (row) => {
      const text = JSON.stringify(row);
      for (let length = 0; length < text.length; length++) {
        expect(isTornLine(text.slice(0, length)), text.slice(0, length)).toBe(true);
      }
      expect(isTornLine(text)).toBe(false);
    });
    await fc.assert(property, { seed: 1, numRuns: 200 });
  });

  test("counts in metrics.jsonl without a newline", async () => {
    expect(await readMetrics(createTestDirectory({ "metrics.jsonl": '{"step":1}\n{"step":2}' }))).toEqual([
      { step: 1 },
      { step: 2 },
    ]);
  });

  async function writeOnePrompt() {
    const server = await setUpMockServer(() => "Café");
    const directory = createTestDirectory({ "prompts.txt": "Write a poem.\n" });
    const [prompts, output] = [join(directory, "prompts.txt"), join(directory, "drafts.jsonl")];
    const options = { model: server.settings(), prompts, output, mode: "plain", n: 1 } as const;
    await writeAll(options);
    appendFileSync(prompts, "Write a song.\n");
    return { options, output, line: readText(output).trimEnd() };
  }

  test("is kept by writeAll as an editor saved it, with a BOM and no newline", async () => {
    const { options, output, line } = await writeOnePrompt();
    const edited = `\ufeff${line.replace("Café", "Edited")}`;
    writeFileSync(output, edited);
    expect(await writeAll(options)).toMatchObject({ resumed: 1, written: 1 });
    expect(readText(output).split("\n")).toEqual([edited, expect.stringContaining("song"), ""]);
  });

  test("is rejected by writeAll, and kept, if an edit has broken its syntax", async () => {
    const { options, output, line } = await writeOnePrompt();
    const edited = line.replace("Café", 'She said "no"');
    writeFileSync(output, edited);
    await expectInputError(writeAll(options), "drafts.jsonl:1");
    expect(readText(output)).toBe(edited);
  });

  test.each(['{"version":1,"id":"ab', "\0\0\0"])(
    "%j is removed by writeAll, unless it refuses the job",
    async (tail) => {
      const { options, output, line } = await writeOnePrompt();
      appendFileSync(output, tail);
      await expectInputError(writeAll({ ...options, n: 2 }), "another model, seed or settings");
      expect(readText(output)).toBe(`${line}\n${tail}`);
      await writeAll(options);
      expect(
        readText(output)
          .trimEnd()
          .split("\n")
          .map((text) => JSON.parse(text).instruction),
      ).toEqual(["Write a poem.", "Write a song."]);
    },
  );
});
