import { test } from "vitest";
import { assertTensorLayout } from "../../../../../src/engine/local/backends/ggml/runtime/tensor.ts";
import { expectError } from "../../../../expect-error.ts";
import { openTestEngine } from "../../helpers.ts";

test("a ggml build whose tensor fields are at other offsets is rejected", async () => {
  const { ggml } = (await openTestEngine({ device: "cpu" })).backend.device;
  assertTensorLayout(ggml);
  const shiftedGgml = { ...ggml, view_4d: (...args) => ggml.view_4d(...args) + 8 };
  expectError(() => assertTensorLayout(shiftedGgml), "ERR_UNSUPPORTED", "ggml_tensor", "shape 2,3,5,7");
});
