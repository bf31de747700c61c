// Calls ATen operators by name through torch_call_dispatcher, which takes and returns a stack of 64-bit values.
import { bindChecked, bindFunction, callForValue, copyMemory, Int64Buffer } from "./library.ts";
import { holdInCurrentScope } from "./scope.ts";
import { Allocation, type DataType, deleteHandle, Tensor, type TorchDevice } from "./tensor.ts";

/** The ABI's codes, which are fixed. */
export const DATA_TYPE_CODES = { i8: 1, i32: 3, i64: 4, f16: 5, f32: 6, f64: 7, bool: 11, bf16: 15 };
export const DEVICE_TYPE_CODES = { cpu: 0, cuda: 1 };
const DATA_TYPES = new Map(Object.entries(DATA_TYPE_CODES).map(([name, code]) => [code, name as DataType]));
/** The encoding that this file writes is that of libtorch 2.10. */
const ABI_VERSION = (2n << 56n) | (10n << 48n);
/** Later releases append optional arguments to some schemas. A zero slot reads as None. */
const SPARE_SLOT_COUNT = 8;

const callDispatcher = bindChecked("cpu", "torch_call_dispatcher", "str str void* uint64_t");
const createList = bindChecked("cpu", "torch_new_list_reserve_size", "size_t void*");
const pushToList = bindChecked("cpu", "torch_list_push_back", "uintptr_t int64_t");
const createString = bindChecked("cpu", "torch_new_string_handle", "str size_t void*");
const createInteger = bindChecked("cpu", "aoti_torch_scalar_to_tensor_int64", "int64_t void*");
const createFloat = bindChecked("cpu", "aoti_torch_scalar_to_tensor_float64", "double void*");
const [isDefined, getRank, getSizes, getStrides, getDataType] = [
  "is_defined",
  "get_dim",
  "get_sizes",
  "get_strides",
  "get_dtype",
].map((name) => bindChecked("cpu", `aoti_torch_${name}`, "uintptr_t void*"));
/** C++'s operator new: the dispatcher deletes the box of an optional, and has no allocator for one before 2.13. */
const allocateBox = bindFunction("cpu", "_Znwm", "size_t", "uintptr_t");
const writeBox = bindFunction<void>("cpu", "memcpy", "uintptr_t void* size_t", "void");

const scratch = new Int64Buffer(8);
const scratchFloats = new Float64Array(scratch.words.buffer);

/** Writes a value into slot `index`. The dispatcher takes ownership of handles, lists and boxes. */
type Encoder = (value: never, target: Int64Buffer, index: number) => void;

/** A number stands for a tensor of no dimensions on the CPU, which elementwise operators accept on any device. */
export function createHandle(value: Tensor | number): number {
  if (value instanceof Tensor) return value.createHandle();
  return callForValue(Number.isSafeInteger(value) ? createInteger : createFloat, value);
}

const INTEGER_ENCODERS: Record<string, (value: never) => number> = {
  Tensor: createHandle,
  int: (value: number) => value,
  bool: (value: boolean | undefined) => (value ? 1 : 0),
  ScalarType: (value: DataType) => DATA_TYPE_CODES[value],
  str: (value: string) => callForValue(createString, value, value.length),
};

function createEncoder(type: string): Encoder {
  if (type.endsWith("?")) {
    const encodeInner = createEncoder(type.slice(0, -1));
    return (value, target, index) => {
      if (value === undefined) return;
      encodeInner(value, scratch, 0);
      const box = allocateBox(8);
      writeBox(box, scratch.words, 8);
      target.set(index, box);
    };
  }
  if (type.endsWith("[]")) {
    const encodeItem = INTEGER_ENCODERS[type.slice(0, -2)];
    return (items: never[], target, index) => {
      const list = callForValue(createList, items.length);
      for (const item of items) pushToList(list, encodeItem(item));
      target.set(index, list);
    };
  }
  if (type === "float") {
    return (value: number, target, index) => {
      scratchFloats[0] = value;
      target.words[2 * index] = scratch.words[0];
      target.words[2 * index + 1] = scratch.words[1];
    };
  }
  const encode = INTEGER_ENCODERS[type];
  return (value, target, index) => target.set(index, encode(value));
}

/** Takes ownership of a handle that libtorch returned. The tensor belongs to the current scope. */
export function adoptHandle(handle: number, device: TorchDevice): Tensor {
  const allocation = new Allocation(handle);
  // An operator leaves an output undefined if it was not asked to compute it.
  if (!callForValue(isDefined, handle)) return holdInCurrentScope(new Tensor(allocation, device, "f32", [0], [1]));
  const rank = callForValue(getRank, handle);
  const [shape, strides] = [getSizes, getStrides].map((getArray) => {
    copyMemory(scratch.words, callForValue(getArray, handle), 8 * rank);
    return Array.from({ length: rank }, (_, axis) => scratch.get(axis));
  });
  const dtype = DATA_TYPES.get(callForValue(getDataType, handle)) as DataType;
  return holdInCurrentScope(new Tensor(allocation, device, dtype, shape, strides));
}

/** `signature` lists the schema's argument types, separated by spaces. The result is the stack after the call. */
function defineCall(schemaName: string, signature: string): (args: readonly unknown[]) => Int64Buffer {
  const [name, overload = ""] = `aten::${schemaName}`.split(".");
  const encoders = signature.split(" ").map(createEncoder);
  const stack = new Int64Buffer(encoders.length + SPARE_SLOT_COUNT);
  return (args) => {
    stack.words.fill(0);
    for (let index = 0; index < encoders.length; index++) encoders[index](args[index] as never, stack, index);
    callDispatcher(name, overload, stack.words, ABI_VERSION);
    return stack;
  };
}

/** An operator that returns new tensors, on the device of its first argument. */
export function defineTupleOperator<Args extends [Tensor | Tensor[], ...unknown[]]>(
  schemaName: string,
  signature: string,
  outputCount: number,
): (...args: Args) => Tensor[] {
  const call = defineCall(schemaName, signature);
  return (...args) => {
    const { device } = Array.isArray(args[0]) ? args[0][0] : args[0];
    const stack = call(args);
    return Array.from({ length: outputCount }, (_, index) => adoptHandle(stack.get(index), device));
  };
}

export function defineOperator<Args extends [Tensor | Tensor[], ...unknown[]]>(
  schemaName: string,
  signature: string,
): (...args: Args) => Tensor {
  const call = defineTupleOperator<Args>(schemaName, signature, 1);
  return (...args) => call(...args)[0];
}

/** An operator that writes into one of its arguments. If it also returns that argument, the extra handle is dropped. */
export function defineInPlaceOperator<Args extends unknown[]>(
  schemaName: string,
  signature: string,
  returnsTensor = true,
): (...args: Args) => void {
  const call = defineCall(schemaName, signature);
  return (...args) => {
    const stack = call(args);
    if (returnsTensor) deleteHandle(stack.get(0));
  };
}
