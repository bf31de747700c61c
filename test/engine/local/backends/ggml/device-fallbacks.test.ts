import { test } from "vitest";
import { GgmlBackend } from "../../../../../src/engine/local/backends/ggml/backend.ts";
import { Device, listDevices } from "../../../../../src/engine/local/backends/ggml/runtime/device.ts";
import { LocalEngine } from "../../../../../src/engine/local/engine.ts";
import { DEVICE, openTestEngine } from "../../helpers.ts";
import { checkPass } from "../../reference.ts";

async function createEngineWithoutBackwardOps() {
  const { ggml } = (await openTestEngine()).backend.device;
  const info = listDevices(ggml).find(({ kind }) => kind === DEVICE);
  const device = new Device(ggml, info, {
    threadCount: 1,
    disabledOps: ["OUT_PROD", "RMS_NORM_BACK", "SOFT_MAX_BACK"],
  });
  return new LocalEngine(new GgmlBackend(device), { precision: "auto" });
}

test("LoRA's gradients without the ops that Metal lacks", async () =>
  checkPass("llama", "lora", { engine: await createEngineWithoutBackwardOps() }));

test("all gradients without the ops that Metal lacks, with recomputation", async () =>
  checkPass("llama-tied", "full", { engine: await createEngineWithoutBackwardOps(), sizes: { keptTokens: 0 } }));
