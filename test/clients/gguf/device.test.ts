import { join } from "node:path";
import { onTestFinished, test, vi } from "vitest";
import { openGguf } from "../../../src/clients/gguf/model.ts";
import { expectError } from "../../expect-error.ts";
import { createTestDirectory } from "../../model/scratch.ts";

const openOnDevice = (device) =>
  openGguf({ path: join(createTestDirectory(), "model.gguf"), contextTokens: 64, device });

test("cuda needs a Vulkan GPU, and does not fall back to the CPU", async () => {
  // An empty driver list hides this machine's GPUs.
  vi.stubEnv("VK_ICD_FILENAMES", join(createTestDirectory(), "missing.json"));
  vi.stubEnv("VK_DRIVER_FILES", undefined);
  onTestFinished(() => void vi.unstubAllEnvs());
  await expectError(openOnDevice("cuda"), "ERR_UNSUPPORTED", "device cuda", "vulkan", "no GPU");
});

test("a CUDA device index is rejected, since Vulkan's indices may differ", async () => {
  await expectError(openOnDevice("cuda:1"), "ERR_UNSUPPORTED", "cuda:1", "GGML_VK_VISIBLE_DEVICES");
});
