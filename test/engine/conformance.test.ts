import { afterAll } from "vitest";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { local } from "../scoring/helpers.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { createPolicySpec, describeConformance } from "./conformance.ts";

const registry = new ModelRegistry({ local: { ...local, threads: 1 } });
const opened = { engine: await registry.getLocalEngine(), spec: await createPolicySpec(await writeTinyModel()) };
afterAll(() => registry.close());

describeConformance("the local engine", () => opened);
