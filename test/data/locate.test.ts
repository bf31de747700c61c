import { readFileSync } from "node:fs";
import { describe, expect, test, vi } from "vitest";
import { readExamples } from "../../src/data/read.ts";
import { expectError } from "../expect-error.ts";
import { startMockHub } from "../model/hub/mock-hub.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { collectMessages, EXAMPLES, getFixturePath, readAllExamples } from "./helpers.ts";

/** Each file has one prompt, which is its path. */
const createFiles = (...paths: string[]) => Object.fromEntries(paths.map((path) => [path, { prompt: path }]));
const listReadFiles = async (source) => (await readAllExamples(source)).map(({ instruction }) => instruction);

describe("a directory", () => {
  test("is read in order, ignoring files that are not data", async () => {
    const path = createTestDirectory(
      createFiles("10.json", "2.jsonl", "more/a.json", ".git/x.json", "~$a.xlsx", "dataset_info.json", "a.png"),
    );
    expect(await listReadFiles(path)).toEqual(["2.jsonl", "10.json", "more/a.json"]);
    expect(await listReadFiles({ path, files: ["**/a.json", "[0-9].*"] })).toEqual(["2.jsonl", "more/a.json"]);
    await expectError(readExamples({ path, files: "*.csv" }), "ERR_NOT_FOUND", "*.csv", "10.json");
    await expectError(readExamples(createTestDirectory({ "a.png": "" })), "ERR_NOT_FOUND", '"a.png"');
  });

  test("defaults to its training split, and reports the ignored files", async () => {
    const path = createTestDirectory(createFiles("my_train1.json", "dev/a.json", "test.json", "contest.json"));
    expect(await listReadFiles(path)).toEqual(["my_train1.json"]);
    expect(await collectMessages(path)).toContain('not "contest.json", "dev/a.json", "test.json"');
    expect(await listReadFiles({ path, split: "valid" })).toEqual(["dev/a.json"]);
    await expectError(readExamples({ path, split: "holdout" }), "ERR_INVALID_SETTING", '"holdout"', '"train"');
    expect(await listReadFiles(createTestDirectory(createFiles("stories.json", "eval.json")))).toEqual([
      "stories.json",
    ]);
    expect(await listReadFiles(createTestDirectory(createFiles("test.json")))).toEqual(["test.json"]);
  });

  test("follows the subsets and splits of its card", async () => {
    const card = `---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/part-*"}
  - {split: test, path: [en/holdout.json]}
- config_name: zh
  data_dir: zh
---`;
    const path = createTestDirectory({
      "README.md": card,
      ...createFiles("en/part-1.json", "en/holdout.json", "zh/a.json"),
    });
    await expectError(readExamples(path), "ERR_INVALID_SETTING", "subset", '"en", "zh"');
    expect(await listReadFiles({ path, subset: "en" })).toEqual(["en/part-1.json"]);
    expect(await listReadFiles({ path, subset: "en", split: "test" })).toEqual(["en/holdout.json"]);
    expect(await listReadFiles({ path, subset: "zh" })).toEqual(["zh/a.json"]);
  });
});

describe("a hub data set", () => {
  const trainPath = "data/train-00000-of-00001.parquet";
  const testPath = "data/test_gen-00000-of-00001.json";

  test("is downloaded once, one split only, and then read offline", async () => {
    const hub = await startMockHub();
    const files = {
      "README.md": "# Stories",
      [trainPath]: readFileSync(getFixturePath("rows.parquet")),
      ...createFiles(testPath),
    };
    hub.publish("someone/stories", files, { type: "dataset" });
    expect(await readAllExamples("someone/stories")).toEqual(EXAMPLES);
    expect(hub.requests.filter(({ url }) => url.includes("test_gen"))).toEqual([]);
    expect(await listReadFiles({ path: "someone/stories", split: "test_gen" })).toEqual([testPath]);
    hub.close();
    vi.stubEnv("HF_HUB_OFFLINE", "1");
    expect(await readAllExamples("someone/stories")).toEqual(EXAMPLES);
  });

  test("is read at a revision, including the .wp_target file", async () => {
    const hub = await startMockHub();
    const commit = hub.publish("someone/stories", { "a.wp_source": "A\n", "a.wp_target": "a\n" }, { type: "dataset" });
    hub.publish("someone/stories", createFiles("new.json"), { type: "dataset" });
    expect(await readAllExamples(`someone/stories@${commit}`)).toEqual([{ instruction: "A", answer: "a" }]);
    await expect(readExamples("someone/missing")).rejects.toThrow("someone/missing");
  });

  test("is not requested for a mistyped local path", async () => {
    const hub = await startMockHub();
    for (const path of ["stories", "private/stories.csv", "test/stories", "./a/b"]) {
      await expectError(readExamples(path), "ERR_NOT_FOUND", path);
    }
    expect(hub.requests).toEqual([]);
  });
});
