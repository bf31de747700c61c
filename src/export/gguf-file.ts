// GGUF version 3: typed metadata, a table of tensors, then each tensor's bytes at an aligned offset.
import { roundUp } from "../util/numbers.ts";

const ALIGNMENT = 32;
const VALUE_TYPES = { uint32: 4, int32: 5, float32: 6, bool: 7, string: 8, array: 9 };

/** A bare number is a uint32. An undefined value is left out. */
export type GgufMetadata = Record<
  string,
  string | boolean | number | { float: number } | string[] | Int32Array | undefined
>;

export interface GgufTensor {
  name: string;
  /** Outermost first. */
  shape: number[];
  typeId: number;
  byteLength: number;
  readBytes(): AsyncIterable<Uint8Array>;
}

export async function* encodeGguf(metadata: GgufMetadata, tensors: readonly GgufTensor[]): AsyncGenerator<Uint8Array> {
  const entries = Object.entries(metadata).flatMap(([key, value]) =>
    value === undefined ? [] : [Buffer.concat([encodeString(key), encodeValue(value)])],
  );
  let offset = 0;
  const tensorInfos = tensors.flatMap(({ name, shape, typeId, byteLength }) => {
    const tensorInfo = [
      encodeString(name),
      encodeUint32(shape.length),
      ...shape.toReversed().map(encodeUint64),
      encodeUint32(typeId),
      encodeUint64(offset),
    ];
    offset += roundUp(byteLength, ALIGNMENT);
    return tensorInfo;
  });
  const counts = [encodeUint64(tensors.length), encodeUint64(entries.length)];
  const header = Buffer.concat([Buffer.from("GGUF"), encodeUint32(3), ...counts, ...entries, ...tensorInfos]);
  yield header;
  yield createPadding(header.length);
  for (const { readBytes: bytes, byteLength } of tensors) {
    yield* bytes();
    yield createPadding(byteLength);
  }
}

function encodeValue(value: NonNullable<GgufMetadata[string]>): Buffer {
  const encodeWithType = (type: keyof typeof VALUE_TYPES, parts: Uint8Array[]): Buffer =>
    Buffer.concat([encodeUint32(VALUE_TYPES[type]), ...parts]);
  if (typeof value === "string") return encodeWithType("string", [encodeString(value)]);
  if (typeof value === "boolean") return encodeWithType("bool", [Uint8Array.of(Number(value))]);
  if (typeof value === "number") return encodeWithType("uint32", [encodeUint32(value)]);
  if ("float" in value) return encodeWithType("float32", [toBytes(Float32Array.of(value.float))]);
  if (value instanceof Int32Array)
    return encodeWithType("array", [encodeWithType("int32", [encodeUint64(value.length), toBytes(value)])]);
  return encodeWithType("array", [encodeWithType("string", [encodeUint64(value.length), ...value.map(encodeString)])]);
}

function encodeString(value: string): Buffer {
  const bytes = Buffer.allocUnsafe(8 + Buffer.byteLength(value));
  bytes.writeBigUInt64LE(BigInt(bytes.write(value, 8)));
  return bytes;
}

const toBytes = ({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array =>
  new Uint8Array(buffer, byteOffset, byteLength);
const encodeUint32 = (value: number): Uint8Array => toBytes(Uint32Array.of(value));
const encodeUint64 = (value: number): Uint8Array => toBytes(BigUint64Array.of(BigInt(value)));
const createPadding = (length: number): Uint8Array => new Uint8Array(roundUp(length, ALIGNMENT) - length);
