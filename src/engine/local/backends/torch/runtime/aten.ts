// The ATen operators in use that exist on every device. A name that ends in "Into" writes into an existing tensor.
import {
  adoptHandle,
  createHandle,
  DATA_TYPE_CODES,
  DEVICE_TYPE_CODES,
  defineInPlaceOperator,
  defineOperator,
  defineTupleOperator,
} from "./dispatcher.ts";
import { bindChecked, type CheckedFunction, callForValue, type DeviceKind, Int64Buffer } from "./library.ts";
import { type DataType, deleteHandle, getContiguousStrides, type Tensor, type TorchDevice } from "./tensor.ts";

type Operand = Tensor | number;
const defineUnary = (name: string): ((input: Tensor) => Tensor) => defineOperator<[Tensor]>(name, "Tensor");
const defineBinary = (name: string): ((left: Tensor, right: Operand) => Tensor) =>
  defineOperator<[Tensor, Operand]>(name, "Tensor Tensor");
type Reduction = [input: Tensor, axes: number[], keepAxes?: boolean, dtype?: DataType];
type AlongAxis = [input: Tensor, axis: number, dtype?: DataType];

export const cos = defineUnary("cos");
export const sin = defineUnary("sin");
export const abs = defineUnary("abs");
export const floor = defineUnary("floor");
export const round = defineUnary("round");
export const expm1 = defineUnary("expm1");
export const silu = defineUnary("silu");
export const multiply = defineBinary("mul.Tensor");
export const divide = defineBinary("div.Tensor");
export const minimum = defineBinary("minimum");
export const maximum = defineBinary("maximum");
export const lessThan = defineBinary("lt.Tensor");
export const atLeast = defineBinary("ge.Tensor");
export const bitwiseAnd = defineBinary("bitwise_and.Tensor");
export const shiftRight = defineBinary("bitwise_right_shift.Tensor");
export const dot = defineBinary("dot");
export const batchMatmul = defineBinary("bmm");
export const where = defineOperator<[condition: Tensor, Tensor, Tensor]>("where.self", "Tensor Tensor Tensor");
export const gelu = defineOperator<[Tensor, approximation: "none"]>("gelu", "Tensor str");
export const upperTriangle = defineOperator<[Tensor, diagonal: number]>("triu", "Tensor int");

export const sum = defineOperator<Reduction>("sum.dim_IntList", "Tensor int[]? bool ScalarType?");
export const mean = defineOperator<Reduction>("mean.dim", "Tensor int[]? bool ScalarType?");
export const logSumExp = defineOperator<[Tensor, axes: number[]]>("logsumexp", "Tensor int[] bool");
export const argmax = defineOperator<[Tensor, axis: number, keepAxis: boolean]>("argmax", "Tensor int? bool");
export const cumulativeSum = defineOperator<AlongAxis>("cumsum", "Tensor int ScalarType?");
export const softmax = defineOperator<AlongAxis>("softmax.int", "Tensor int ScalarType?");
export const softmaxBackward = defineOperator<[gradient: Tensor, output: Tensor, axis: number, DataType]>(
  "_softmax_backward_data",
  "Tensor Tensor int ScalarType",
);
/** Values and indices. */
export const topK = defineTupleOperator<[Tensor, count: number, axis: number, largest: true, sorted: true]>(
  "topk",
  "Tensor int int bool bool",
  2,
);
export const searchSorted = defineOperator<[sorted: Tensor, values: Tensor, int32: false, right: true]>(
  "searchsorted.Tensor",
  "Tensor Tensor bool bool str? Tensor?",
);

export const concatenate = defineOperator<[Tensor[], axis: number]>("cat", "Tensor[] int");
export const indexSelect = defineOperator<[Tensor, axis: number, indices: Tensor]>("index_select", "Tensor int Tensor");
/** `indices` are i64. */
export const gather = defineOperator<[Tensor, axis: number, indices: Tensor]>("gather", "Tensor int Tensor bool");

/** The output, and the reciprocal of each row's root mean square. */
export const rmsNorm = defineTupleOperator<[Tensor, shape: number[], weight: Tensor | undefined, epsilon: number]>(
  "_fused_rms_norm",
  "Tensor int[] Tensor? float?",
  2,
);
export const layerNorm = defineTupleOperator<[Tensor, shape: number[], weight: Tensor, bias: Tensor, epsilon: number]>(
  "native_layer_norm",
  "Tensor int[] Tensor? Tensor? float",
  3,
);
export const scaledDotProductAttention = defineOperator<
  [query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: 0, causal: false, scale: number]
>("scaled_dot_product_attention", "Tensor Tensor Tensor Tensor? float bool float? bool");

export const copyInto = defineInPlaceOperator<[target: Tensor, source: Tensor, nonBlocking?: boolean]>(
  "copy_",
  "Tensor Tensor bool",
);
export const fillInto = defineInPlaceOperator<[target: Tensor, value: number]>("fill_.Tensor", "Tensor Tensor");
export const expInto = defineInPlaceOperator<[input: Tensor, target: Tensor]>("exp.out", "Tensor Tensor");
export const multiplyInto = defineInPlaceOperator<[Tensor, Operand, target: Tensor]>("mul.out", "Tensor Tensor Tensor");
export const batchMatmulInto = defineInPlaceOperator<[Tensor, Tensor, target: Tensor]>(
  "bmm.out",
  "Tensor Tensor Tensor",
);
export const siluBackwardInto = defineInPlaceOperator<[gradient: Tensor, input: Tensor, target: Tensor]>(
  "silu_backward.grad_input",
  "Tensor Tensor Tensor",
);
export const logSoftmaxInto = defineInPlaceOperator<[Tensor, axis: number, halfToFloat: false, target: Tensor]>(
  "_log_softmax.out",
  "Tensor int bool Tensor",
);
/** Their indices are i64. */
type Scatter = [target: Tensor, axis: number, indices: Tensor, source: Tensor];
export const indexCopyInto = defineInPlaceOperator<Scatter>("index_copy_", "Tensor int Tensor Tensor");
export const scatterInto = defineInPlaceOperator<Scatter>("scatter_.src", "Tensor int Tensor Tensor");
export const scatterAddInto = defineInPlaceOperator<Scatter>("scatter_add_", "Tensor int Tensor Tensor");

const embeddingBag = defineTupleOperator(
  "_embedding_bag_forward_only",
  "Tensor Tensor Tensor bool int bool Tensor? bool int",
  4,
);
const BAG_MODES = { sum: 0, mean: 1, max: 2 };

/** Output row i reduces the rows of `matrix` at `indices[offsets[i]]` up to the next offset, times their `weights`. */
export function reduceRows(
  matrix: Tensor,
  indices: Tensor,
  offsets: Tensor,
  mode: keyof typeof BAG_MODES = "sum",
  weights?: Tensor,
): Tensor {
  return embeddingBag(matrix, indices, offsets, false, BAG_MODES[mode], false, weights, false, -1)[0];
}

const emptyStrided = bindChecked("cpu", "aoti_torch_empty_strided", "int64_t void* void* int int int void*");
const sizeBuffer = new Int64Buffer(8);
const strideBuffer = new Int64Buffer(8);

export function empty(device: TorchDevice, dtype: DataType, shape: readonly number[]): Tensor {
  const layout = [shape.length, sizeBuffer.fill(shape), strideBuffer.fill(getContiguousStrides(shape))];
  const type = [DATA_TYPE_CODES[dtype], DEVICE_TYPE_CODES[device.kind], device.index];
  return adoptHandle(callForValue(emptyStrided, ...layout, ...type), device);
}

export function full(device: TorchDevice, dtype: DataType, shape: readonly number[], value: number): Tensor {
  const tensor = empty(device, dtype, shape);
  fillInto(tensor, value);
  return tensor;
}

/** A contiguous copy. */
export function copy(tensor: Tensor, dtype = tensor.dtype, device = tensor.device): Tensor {
  const result = empty(device, dtype, tensor.shape);
  copyInto(result, tensor);
  return result;
}

export function cast(tensor: Tensor, dtype: DataType): Tensor {
  return tensor.dtype === dtype ? tensor : copy(tensor, dtype);
}

export function contiguous(tensor: Tensor): Tensor {
  return tensor.isContiguous ? tensor : copy(tensor);
}

// The dispatcher cannot encode a Scalar argument, so `add` and `addmm` go through each device's own C functions.
function bindOnEachDevice(name: string, parameters: string): Record<DeviceKind, CheckedFunction> {
  const bind = (kind: DeviceKind): CheckedFunction => bindChecked(kind, `aoti_torch_${kind}_${name}`, parameters);
  return { cpu: bind("cpu"), cuda: bind("cuda") };
}
const addShims = bindOnEachDevice("add_Tensor", "uintptr_t uintptr_t double void*");
const addmmShims = bindOnEachDevice("addmm_out", "uintptr_t uintptr_t uintptr_t uintptr_t double double");

/** Calls `use` with a temporary handle for each operand. */
export function withHandles<T>(operands: readonly Operand[], use: (handles: number[]) => T): T {
  const handles = operands.map(createHandle);
  try {
    return use(handles);
  } finally {
    for (const handle of handles) deleteHandle(handle);
  }
}

/** left + scale · right, for floating-point tensors. */
export function add(left: Tensor, right: Operand, scale = 1): Tensor {
  const handle = withHandles([left, right], (handles) => callForValue(addShims[left.device.kind], ...handles, scale));
  return adoptHandle(handle, left.device);
}

export function addInto(target: Tensor, addend: Tensor): void {
  copyInto(target, add(target, addend));
}

/** target = addend + scale · left · right. `addend` may be `target`, a row vector, or absent. */
export function matmulInto(target: Tensor, left: Tensor, right: Tensor, addend?: Tensor, scale = 1): Tensor {
  const operands = addend && addend !== target ? [target, left, right, addend] : [target, left, right];
  withHandles(operands, ([output, first, second, base = output]) =>
    addmmShims[target.device.kind](output, base, first, second, addend ? 1 : 0, scale),
  );
  return target;
}

/** scale · left · right */
export function matmul(left: Tensor, right: Tensor, scale = 1): Tensor {
  return matmulInto(empty(left.device, left.dtype, [left.shape[0], right.shape[1]]), left, right, undefined, scale);
}
