// The protocol's protobuf messages, by the field numbers of the tinker SDK. Arrays are encoded as little-endian bytes.
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { BYTES_PER_VALUE, type FloatType, toFloat32 } from "../../model/safetensors/floats.ts";
import type { Continuation } from "../types.ts";

export const PROTOBUF_CONTENT_TYPE = "application/x-protobuf";

const FLOAT32 = 1;
const INT64 = 2;
const BFLOAT16 = 4;
const FLOAT_TYPES: Partial<Record<number, FloatType>> = { [FLOAT32]: "F32", [BFLOAT16]: "BF16" };

export interface Datum {
  tokens: readonly number[];
  /** One value for each token but the first. */
  inputs: Record<string, Float32Array>;
}

export interface Pass {
  loss: "cross_entropy" | "importance_sampling";
  forwardOnly: boolean;
  data: readonly Datum[];
}

/** Shared, so that its buffer grows only once. */
const writer = new BinaryWriter();

export function encodePass(modelId: string, seqId: number, { loss, forwardOnly, data }: Pass): Uint8Array {
  const writeTag = (fieldNumber: number): BinaryWriter => writer.tag(fieldNumber, WireType.LengthDelimited);
  const writeVarint = (fieldNumber: number, value: number): BinaryWriter =>
    writer.tag(fieldNumber, WireType.Varint).uint32(value);
  const writeArray = (array: ArrayBufferView): BinaryWriter =>
    writeTag(1).bytes(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));

  function writeTensor(name: string, dtype: number, values: ArrayBufferView, length: number): void {
    writeTag(2).fork();
    writeTag(1).string(name);
    writeTag(2).fork();
    writeArray(values);
    writeVarint(3, dtype);
    writeVarint(4, length).join().join();
  }

  writeTag(1).string(modelId);
  writeVarint(2, seqId);
  const maxLength = data.reduce((length, { tokens }) => Math.max(length, tokens.length), 0);
  const ids = new Int32Array(maxLength);
  // Each little-endian int64 is written as two int32 values: the token id and a zero.
  const targets = new Int32Array(2 * maxLength);
  for (const { tokens, inputs } of data) {
    const length = tokens.length - 1;
    for (let i = 0; i < length; i++) {
      ids[i] = tokens[i];
      targets[2 * i] = tokens[i + 1];
    }
    writeTag(3).fork();
    writeTag(1).fork();
    writeTag(1).fork();
    writeArray(ids.subarray(0, length)).join().join();
    writeTensor("target_tokens", INT64, targets.subarray(0, 2 * length), length);
    for (const [name, values] of Object.entries(inputs)) writeTensor(name, FLOAT32, values, length);
    writer.join();
  }
  writeTag(4).string(loss);
  return writeVarint(6, Number(forwardOnly)).finish();
}

/** A message's fields by field number, each with all its occurrences. Unknown fields are ignored. */
class MessageFields {
  private readonly values: (Uint8Array | number)[][] = [];

  constructor(message: Uint8Array) {
    const reader = new BinaryReader(message);
    while (reader.pos < reader.len) {
      const [fieldNumber, type] = reader.tag();
      this.values[fieldNumber] ??= [];
      if (type === WireType.LengthDelimited) this.values[fieldNumber].push(reader.bytes());
      else if (type === WireType.Varint) this.values[fieldNumber].push(reader.uint32());
      else reader.skip(type);
    }
  }

  getInteger(fieldNumber: number): number {
    return (this.values[fieldNumber]?.[0] as number | undefined) ?? 0;
  }

  /** A copy, so that it is aligned for any typed array. */
  getBuffer(fieldNumber: number): ArrayBuffer {
    return new Uint8Array((this.values[fieldNumber]?.[0] as Uint8Array | undefined) ?? []).buffer;
  }

  getString(fieldNumber: number): string {
    return Buffer.from(this.getBuffer(fieldNumber)).toString();
  }

  getMessages(fieldNumber: number): MessageFields[] {
    return (this.values[fieldNumber] ?? []).map((message) => new MessageFields(message as Uint8Array));
  }
}

export interface PassResult {
  /** `[datum][token but the first]` */
  logprobs: Float32Array[];
  /** The names of the outputs that the server returned for each datum. */
  outputs: string[];
}

export function decodePass(message: Uint8Array): PassResult {
  const entries = new MessageFields(message).getMessages(2).flatMap((record) => record.getMessages(2));
  const batches = entries.filter((entry) => entry.getString(1) === "logprobs").flatMap((entry) => entry.getMessages(2));
  const logprobs = batches.flatMap((batch) => {
    const dtype = FLOAT_TYPES[batch.getInteger(3)];
    if (!dtype) throw new Error(`logprobs has dtype ${batch.getInteger(3)}; expected float32 or bfloat16`);
    const values = toFloat32(new Uint8Array(batch.getBuffer(1)), dtype);
    const offsets = Array.from(
      new BigInt64Array(batch.getBuffer(2)),
      (offset) => Number(offset) / BYTES_PER_VALUE[dtype],
    );
    return offsets.slice(1).map((end, i) => values.subarray(offsets[i], end));
  });
  return { logprobs, outputs: entries.map((entry) => entry.getString(1)) };
}

export interface SampledSequence extends Pick<Continuation, "stop"> {
  tokens: Int32Array;
  logprobs: Float32Array;
}

export function decodeSamples(message: Uint8Array): SampledSequence[] {
  return new MessageFields(message).getMessages(1).map((sequence) => ({
    stop: sequence.getInteger(1) === 0 ? "stop" : "length",
    tokens: new Int32Array(sequence.getBuffer(2)),
    logprobs: new Float32Array(sequence.getBuffer(3)),
  }));
}
