import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { stringify } from "yaml";
import { loadConfig } from "../../../src/pipeline/config/load.ts";
import { createTestDirectory } from "../../model/scratch.ts";

// These URLs are parsed and never requested.
const PROVIDER = "https://provider.invalid/v1";
const OTHER = "https://other.invalid/v1";

const getValue = (root, path: string) => path.split(".").reduce((value, key) => value[key], root);
const createLayer = (path: string, value: object) =>
  path.split(".").reduceRight((inner, key) => ({ [key]: inner }), value);

test.each([
  ["data.teacher", {}],
  ["embedder", {}],
  ["rl.reward.embedder", {}],
  ["quality", { quality: { type: "server", api: "vllm" } }],
  ["quality.model", { quality: { type: "judge" } }],
  ["equivalence.model", { equivalence: { type: "judge" } }],
  ["tinker", { tinker: { server: "skyrl-jax" } }],
  ["tinker.reference", { tinker: { server: "skyrl-jax", url: PROVIDER } }],
])("%s does not inherit apiKeyEnv across origins", async (path, requiredSettings) => {
  const directory = createTestDirectory({
    "required.yaml": stringify({ model: "m", rl: { prompts: "p" }, ...requiredSettings }),
    "key.yaml": stringify(createLayer(path, { url: PROVIDER, apiKeyEnv: "PROVIDER_KEY" })),
    "base.yaml": "extends: [required.yaml, key.yaml]",
    "part.yaml": stringify(createLayer(path, { url: OTHER })),
    "child.yaml": stringify({ extends: "base.yaml", ...createLayer(path, { url: OTHER }) }),
  });
  const basePath = join(directory, "base.yaml");
  expect(getValue(await loadConfig(basePath), path).apiKeyEnv).toBe("PROVIDER_KEY");
  const configs = await Promise.all([
    loadConfig(join(directory, "child.yaml")),
    loadConfig(`${basePath}+${join(directory, "part.yaml")}`),
    loadConfig(basePath, [`${path}.url=${OTHER}`]),
    loadConfig(basePath, [`${path}.url=null`, `${path}.url=${OTHER}`]),
    loadConfig({ extends: basePath, output: "run", ...createLayer(path, { url: OTHER }) }),
  ]);
  for (const config of configs) {
    const { url, apiKeyEnv } = getValue(config, path);
    expect({ url, apiKeyEnv }).toEqual({ url: OTHER, apiKeyEnv: undefined });
  }
});

async function loadTeacher(teacher: object, overrides: string[]) {
  const source = { model: "m", output: "run", rl: { prompts: "p" }, data: { teacher } };
  const paths = overrides.map((override) => `data.teacher.${override}`);
  return (await loadConfig(source, paths)).data.teacher;
}

test.each([
  [["url=https://PROVIDER.invalid:443/v2"], "PROVIDER_KEY"],
  [["model=small"], "PROVIDER_KEY"],
  [["url=http://provider.invalid/v1"], undefined],
  [["url=https://provider.invalid:8443/v1"], undefined],
  [["url=https://eu.provider.invalid/v1"], undefined],
  [[`url=${OTHER}`, "apiKeyEnv=OTHER_KEY"], "OTHER_KEY"],
  [["apiKeyEnv=OTHER_KEY", `url=${OTHER}`], "OTHER_KEY"],
  [[`url=${OTHER}`, "apiKeyEnv=OTHER_KEY", `url=${PROVIDER}`], undefined],
])("after the overrides %j, apiKeyEnv is %s", async (overrides, expected) => {
  const teacher = await loadTeacher({ url: PROVIDER, apiKeyEnv: "PROVIDER_KEY" }, overrides);
  expect(teacher.apiKeyEnv).toBe(expected);
});

test("an apiKeyEnv without a url applies to the first url", async () => {
  expect(await loadTeacher({ apiKeyEnv: "KEY" }, [`url=${OTHER}`])).toMatchObject({ url: OTHER, apiKeyEnv: "KEY" });
});

test("no sequence of layers pairs a key with another origin", async () => {
  const layer = fc.record({ host: fc.constantFrom("a", "b", "c"), hasKey: fc.boolean() });
  const property = fc.asyncProperty(fc.array(layer, { minLength: 1, maxLength: 6 }), async (layers) => {
    const overrides = layers.flatMap(({ host, hasKey }) => [
      `url=https://${host}.invalid`,
      ...(hasKey ? [`apiKeyEnv=${host.toUpperCase()}`] : []),
    ]);
    const { apiKeyEnv } = await loadTeacher({ url: "https://a.invalid", apiKeyEnv: "A" }, overrides);
    const { host, hasKey } = layers.at(-1);
    expect(hasKey ? [host.toUpperCase()] : [host.toUpperCase(), undefined]).toContain(apiKeyEnv);
  });
  await fc.assert(property, { seed: 1 });
});
