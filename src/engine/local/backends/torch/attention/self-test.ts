// The fused attention kernels are private operators, whose behaviour may differ between releases of libtorch and between
// GPUs. So before they are used, they are compared with attention from plain operators on a small input.
import { dot } from "../../../../../util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../util/random.ts";
import { withScope } from "../runtime/scope.ts";
import type { Tensor, TorchDevice } from "../runtime/tensor.ts";
import { download, upload } from "../runtime/transfer.ts";
import { attendInBuckets } from "./bucketed.ts";
import { attendWithCudnn } from "./cudnn.ts";
import { attendWithFlash } from "./flash.ts";
import { attendPortably } from "./portable.ts";
import { type AttendToSegments, createCausalSegments, mirrorIndices, type Segments } from "./segments.ts";

const QUERY_COUNT = 16;
const KEY_COUNT = 40;
const HEAD_DIM = 64;
/** Relative. bf16 rounding gives about a tenth of it. */
const TOLERANCE = 0.03;

type Kernel = (
  ...args: Parameters<AttendToSegments>
) => Omit<ReturnType<AttendToSegments>, "logSumExp"> & { logSumExp?: Tensor };

/** Compares the output and the gradients or, for a decode step's segments, the output and the log-sum-exp. */
function agreesWithPortable(device: TorchDevice, kernel: Kernel, createSegments: () => Segments): boolean {
  const random = createRandom("attention self-test");
  const createRows = (rowCount: number, headCount: number): Tensor => {
    const values = Float32Array.from({ length: rowCount * headCount * HEAD_DIM }, () => sampleGaussian(random));
    return upload(device, values, "bf16").view(rowCount, headCount, HEAD_DIM);
  };
  return withScope(() => {
    const segments = createSegments();
    const gradient = createRows(QUERY_COUNT, 4);
    const query = createRows(QUERY_COUNT, 4);
    const key = createRows(KEY_COUNT, 2);
    const value = createRows(KEY_COUNT, 2);
    const [actual, expected] = [kernel, attendPortably].map((attend) => {
      const { output, logSumExp, backward } = attend(query, key, value, segments);
      const others = segments.isCausal ? backward(gradient, query, key, value, output) : [logSumExp as Tensor];
      return [output, ...others].map(download);
    });
    return expected.every((values, i) => {
      const errors = values.map((reference, index) => actual[i][index] - reference);
      return dot(errors, errors) <= TOLERANCE ** 2 * dot(values, values);
    });
  });
}

/** Segments with more keys than queries, as after a shared prefix. */
const createPassSegments = (device: TorchDevice): Segments =>
  createCausalSegments(device, [0, 5, QUERY_COUNT], [0, 5, KEY_COUNT]);

export function passesFlashSelfTest(device: TorchDevice): boolean {
  // Keys in any order and with gaps, and an empty segment.
  const createDecodeSegments = (): Segments => ({
    queryOffsets: mirrorIndices(device, [0, 12, QUERY_COUNT, QUERY_COUNT]),
    keyOffsets: mirrorIndices(device, [21, 3, 0, 0]),
    keyLengths: mirrorIndices(device, [17, 9, 0]),
    ...{ maxQueryLength: 128, maxKeyLength: 256, isCausal: false },
  });
  return [() => createPassSegments(device), createDecodeSegments].every((create) =>
    agreesWithPortable(device, attendWithFlash, create),
  );
}

export function passesCudnnSelfTest(device: TorchDevice): boolean {
  const kernel: Kernel = (...args) => attendInBuckets(attendWithCudnn, ...args);
  return agreesWithPortable(device, kernel, () => createPassSegments(device));
}
