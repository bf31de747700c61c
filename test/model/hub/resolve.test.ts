import { existsSync, readdirSync, readFileSync, readlinkSync, rmSync, writeFileSync } from "node:fs";
import { join, relative } from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { downloadHubFiles, listHubFiles, resolveModel } from "../../../src/model/hub/resolve.ts";
import { getHubCacheDirectory, readHubToken } from "../../../src/model/hub/settings.ts";
import { expectError } from "../../expect-error.ts";
import { createTestDirectory, expectInputError, toBuffer } from "../scratch.ts";
import { computeGitHash, computeSha256, MOCK_TOKEN, startMockHub } from "./mock-hub.ts";

const MODEL = { "config.json": { model_type: "llama" }, "tokenizer.json": "{}", "model.safetensors": "weights" };
const readText = (...path: string[]) => readFileSync(join(...path), "utf8");

async function resolveWithWarnings(model: string) {
  const warnings = [];
  const result = await resolveModel(model, { onProgress: (e) => e.type === "warning" && warnings.push(e.message) });
  return { ...result, warnings };
}

describe("a directory", () => {
  test("is pinned by its absolute path, also from ~, with no request", async () => {
    const hub = await startMockHub();
    const home = createTestDirectory({ "a@b/config.json": MODEL["config.json"] });
    const directory = join(home, "a@b");
    vi.stubEnv("HOME", home).stubEnv("USERPROFILE", home);
    expect(await resolveModel(relative(".", directory))).toEqual({ directory, pinnedName: directory });
    expect(await resolveModel("~/a@b")).toEqual({ directory, pinnedName: directory });
    expect(hub.requests).toEqual([]);
  });

  test("that is mistyped, a file or no model is rejected without asking the hub", async () => {
    const hub = await startMockHub();
    for (const name of ["./modle", "/no/such", "runs/one/final", "../gone"]) {
      await expectError(resolveModel(name), "ERR_NOT_FOUND", "no such directory");
    }
    await expectError(resolveModel(" "), "ERR_INVALID_SETTING", "name is empty");
    await expectError(
      resolveModel(join(createTestDirectory(MODEL), "model.safetensors")),
      "ERR_INVALID_SETTING",
      "is a file",
    );
    await expectInputError(resolveModel(createTestDirectory()), "config.json: no such file");
    expect(hub.requests).toEqual([]);
  });
});

describe("a hub model", () => {
  test("has only the needed files downloaded, in huggingface_hub's layout", async () => {
    const hub = await startMockHub();
    const requiredFiles = { ...MODEL, "chat_template.jinja": "", "modules.json": [], "1_Pooling/config.json": {} };
    const commit = hub.publish("acme/tiny", { "pytorch_model.bin": "x", "onnx/config.json": {}, ...requiredFiles });
    const repo = join(hub.cache, "models--acme--tiny");
    const { directory, pinnedName } = await resolveModel("acme/tiny");

    expect([directory, pinnedName]).toEqual([join(repo, "snapshots", commit), `acme/tiny@${commit}`]);
    expect(readdirSync(directory)).toHaveLength(6);
    for (const [path, content] of Object.entries(requiredFiles))
      expect(readFileSync(join(directory, path))).toEqual(toBuffer(content));
    expect(readText(repo, "refs/main")).toBe(commit);
    expect(readlinkSync(join(directory, "model.safetensors"))).toBe(
      join("../../blobs", computeSha256(toBuffer("weights"))),
    );
    expect(readlinkSync(join(directory, "tokenizer.json"))).toBe(join("../../blobs", computeGitHash(toBuffer("{}"))));
    expect(JSON.parse(readText(repo, "trees", `${commit}.json`))).toMatchObject({
      format_version: 1,
      files: { "pytorch_model.bin": { size: 1, blob_id: computeGitHash(toBuffer("x")) } },
    });
  });

  test("in shards gets those that its index names", async () => {
    const hub = await startMockHub();
    const weight_map = { a: "model-1.safetensors", b: "model-2.safetensors", c: "model-1.safetensors" };
    const shards = { "model-1.safetensors": "1", "model-2.safetensors": "2", "consolidated.safetensors": "12" };
    hub.publish("acme/big", {
      "config.json": MODEL["config.json"],
      "model.safetensors.index.json": { weight_map },
      ...shards,
    });
    const { directory } = await resolveModel("acme/big");
    expect(readdirSync(directory).filter((name) => name.endsWith(".safetensors"))).toEqual([
      weight_map.a,
      weight_map.b,
    ]);
  });

  test("that is unsupported is rejected before its weights, unless the caller's check accepts it", async () => {
    const hub = await startMockHub();
    hub.publish("acme/bert", { ...MODEL, "config.json": { model_type: "bert" } });
    hub.publish("acme/old", { "config.json": MODEL["config.json"], "pytorch_model.bin": "x" });
    await expectError(resolveModel("acme/bert"), "ERR_UNSUPPORTED", 'model_type "bert" is not supported');
    await expectError(resolveModel("acme/old"), "ERR_UNSUPPORTED", /acme\/old: .*pytorch_model.bin is in a format/);
    expect(hub.requests.filter(({ url }) => /safetensors|\.bin/.test(url))).toEqual([]);

    const check = vi.fn(async (directory) => readdirSync(directory));
    expect(readText((await resolveModel("acme/bert", { check })).directory, "model.safetensors")).toBe("weights");
    expect(check).toHaveResolvedWith(["config.json", "tokenizer.json"]);
  });

  test("follows its branch and reuses unchanged files, while a pinned commit needs no request", async () => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", MODEL);
    const first = await resolveModel("acme/tiny");
    hub.publish("acme/tiny", { ...MODEL, "tokenizer.json": "new" });
    hub.publish("acme/tiny", { ...MODEL, "tokenizer.json": "proposed" }, { branch: "refs/pr/1" });
    expect(readText((await resolveModel("acme/tiny")).directory, "tokenizer.json")).toBe("new");
    expect(readText((await resolveModel("acme/tiny@refs/pr/1")).directory, "tokenizer.json")).toBe("proposed");
    expect(hub.requests.filter(({ server }) => server === "cdn")).toHaveLength(1);

    hub.requests.length = 0;
    expect(await resolveModel(first.pinnedName)).toEqual(first);
    expect(hub.requests).toEqual([]);
  });

  test("is repaired when a blob was deleted and its listing damaged", async () => {
    const hub = await startMockHub();
    const commit = hub.publish("acme/tiny", MODEL);
    const { directory } = await resolveModel("acme/tiny");
    rmSync(join(directory, "../../blobs", computeSha256(toBuffer("weights"))));
    writeFileSync(join(directory, "../../trees", `${commit}.json`), "{");
    expect(readText((await resolveModel("acme/tiny")).directory, "model.safetensors")).toBe("weights");
  });

  test("that is missing, or lacks the revision, is named", async () => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", MODEL);
    await expectError(
      resolveModel("models/tyni"),
      "ERR_NOT_FOUND",
      "models/tyni: no such directory here, and no such model",
    );
    await expectError(resolveModel("acme/tiny@v2"), "ERR_NOT_FOUND", 'there is no revision "v2"');
    await expectInputError(resolveModel("acme/tiny@"), 'the revision ""');
    await expectInputError(listHubFiles({ type: "model", id: "acme/tiny", revision: "../x" }), "not a relative path");
    await expectError(listHubFiles({ type: "dataset", id: "../x" }), "ERR_INVALID_SETTING", "not a hub id");
    expect(existsSync(hub.cache)).toBe(false);
  });

  test("whose listing has a path outside its directory is rejected", async () => {
    const hub = await startMockHub();
    hub.publish("acme/odd", { ...MODEL, "../outside.json": "x" });
    await expectInputError(resolveModel("acme/odd"), "not a relative path");
  });
});

describe("without the hub", () => {
  test("HF_HUB_OFFLINE serves the cache, names what it lacks, and makes no request", async () => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", MODEL);
    const online = await resolveModel("acme/tiny");
    vi.stubEnv("HF_HUB_OFFLINE", "true");
    hub.requests.length = 0;
    expect(await resolveWithWarnings("acme/tiny")).toEqual({ ...online, warnings: [] });
    await expectError(resolveModel("acme/other"), "ERR_NOT_FOUND", "not in the cache, and HF_HUB_OFFLINE");
    rmSync(join(online.directory, "tokenizer.json"));
    await expectError(resolveModel("acme/tiny"), "ERR_NOT_FOUND", "tokenizer.json is not in the cache");
    expect(hub.requests).toEqual([]);
  });

  test("the last complete commit is the fallback, with a warning", async () => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", MODEL);
    const complete = await resolveModel("acme/tiny");
    hub.publish("acme/tiny", { ...MODEL, "model.safetensors": "newer" });
    hub.onLargeFile = (_, response) => Boolean(response.writeHead(410).end());
    await expect(resolveModel("acme/tiny")).rejects.toThrow("HTTP 410");
    hub.close();
    expect(await resolveWithWarnings("acme/tiny")).toEqual({
      ...complete,
      warnings: [expect.stringMatching("cached copy")],
    });
    await expect(resolveModel("acme/other")).rejects.toThrow(`the connection to ${hub.url} failed`);
  });

  test("a snapshot that transformers left without a listing is used as found", async () => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", MODEL);
    const online = await resolveModel("acme/tiny");
    rmSync(join(online.directory, "../../trees"), { recursive: true });
    vi.stubEnv("HF_HUB_OFFLINE", "1");
    expect(await resolveWithWarnings("acme/tiny")).toEqual({
      ...online,
      warnings: [expect.stringMatching("only the 3")],
    });
  });
});

describe("the token", () => {
  test.each([
    ["gated", "ERR_SERVER_SETUP", /acme\/tiny is gated: ask for access at http.*\/acme\/tiny, then set HF_TOKEN/],
    ["private", "ERR_NOT_FOUND", /If it is private, set HF_TOKEN/],
  ])("opens a %s model, and reaches no other origin", async (access, code, message) => {
    const hub = await startMockHub();
    hub.publish("acme/tiny", { ...MODEL, "README.md": "", "a.txt": "" }, { access });
    await expectError(resolveModel("acme/tiny"), code, message);
    writeFileSync(join(hub.home, "token"), `${MOCK_TOKEN}\r\n`);
    // The token at the default path is for huggingface.co, and the mock is another origin.
    await expectInputError(resolveModel("acme/tiny"), "set HF_TOKEN to a token for this HF_ENDPOINT");
    expect(hub.requests.filter(({ authorization }) => authorization)).toEqual([]);
    vi.stubEnv("HF_TOKEN_PATH", join(hub.home, "token"));
    expect(readText((await resolveModel("acme/tiny")).directory, "model.safetensors")).toBe("weights");
    expect(hub.requests.filter(({ server }) => server === "cdn").map((r) => r.authorization)).toEqual([undefined]);
    vi.stubEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").stubEnv("HF_HUB_CACHE", createTestDirectory());
    await expectError(resolveModel("acme/tiny"), code, message);
  });

  test.each([
    ["hf_secret", "rejected the access token"],
    ["hf_secret\nsecret", "HF_TOKEN: a token is one word"],
  ])("in HF_TOKEN overrides the saved one, and a bad one is not quoted: %j", async (token, message) => {
    const hub = await startMockHub();
    writeFileSync(join(hub.home, "token"), MOCK_TOKEN);
    vi.stubEnv("HF_TOKEN", token);
    const error = await resolveModel("acme/tiny").catch((error) => error);
    expect(error.message).toContain(message);
    expect(`${error.stack} ${error.cause}`).not.toContain("secret");
  });
});

test("the saved token is read for huggingface.co only", async () => {
  onTestFinished(() => void vi.unstubAllEnvs());
  for (const name of ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
    vi.stubEnv(name, "");
  }
  vi.stubEnv("HF_HOME", createTestDirectory({ token: MOCK_TOKEN }));
  const tokens = [];
  for (const endpoint of ["", "https://huggingface.co/", "http://huggingface.co", "https://mirror.invalid"]) {
    vi.stubEnv("HF_ENDPOINT", endpoint);
    tokens.push(await readHubToken());
  }
  expect(tokens).toEqual([MOCK_TOKEN, MOCK_TOKEN, undefined, undefined]);
});

test("HF_ENDPOINT may end in a slash, but must be a URL", async () => {
  const hub = await startMockHub();
  const commit = hub.publish("acme/tiny", MODEL);
  vi.stubEnv("HF_ENDPOINT", hub.url.replace("http://", ""));
  await expectError(resolveModel("acme/tiny"), "ERR_INVALID_SETTING", "HF_ENDPOINT must be");
  vi.stubEnv("HF_ENDPOINT", `${hub.url}/`);
  expect((await resolveModel("acme/tiny")).pinnedName).toBe(`acme/tiny@${commit}`);
});

test("the cache directory follows the variables in huggingface_hub's order", () => {
  onTestFinished(() => void vi.unstubAllEnvs());
  const directory = createTestDirectory();
  const suffixes = { XDG_CACHE_HOME: "huggingface/hub", HF_HOME: "hub", HUGGINGFACE_HUB_CACHE: "", HF_HUB_CACHE: "" };
  for (const name in suffixes) vi.stubEnv(name, "");
  for (const [name, suffix] of Object.entries(suffixes)) {
    vi.stubEnv(name, join(directory, name));
    expect(getHubCacheDirectory()).toBe(join(directory, name, suffix));
  }
});

test("a data set is listed across pages, downloaded in part, and read again offline", async () => {
  const hub = await startMockHub();
  const files = { "README.md": "card", "a.csv": "a", "b.csv": "b", "data/train #1 诗.parquet": "rows", "z.csv": "" };
  const commit = hub.publish("acme/poems", files, { type: "dataset" });
  const repo = { type: "dataset", id: "acme/poems" } as const;
  const path = "data/train #1 诗.parquet";

  for (const offline of ["0", "1"]) {
    vi.stubEnv("HF_HUB_OFFLINE", offline);
    const expectedFiles = Object.entries(files).map(([path, text]) => ({ path, size: text.length }));
    expect(await listHubFiles(repo)).toEqual({ commit, files: expectedFiles });
    const directory = await downloadHubFiles({ ...repo, revision: commit }, [path]);
    expect(directory).toBe(join(hub.cache, "datasets--acme--poems/snapshots", commit));
    expect([readdirSync(directory), readText(directory, path)]).toEqual([["data"], "rows"]);
    await expectError(downloadHubFiles(repo, ["c.csv"]), "ERR_NOT_FOUND", "there is no file c.csv");
  }
  await expectError(downloadHubFiles(repo, ["a.csv"]), "ERR_NOT_FOUND", "a.csv is not in the cache");
});
