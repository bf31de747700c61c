// hyparquet ignores the CRC-32 that a writer may store in each page's header.
import { crc32 } from "node:zlib";
import type { AsyncBuffer, RowGroup } from "hyparquet";
import { deserializeTCompactProtocol } from "hyparquet/src/thrift.js";

/** Throws if a page of `rowGroup` fails its checksum. A column is checked up to its first page without one. */
export async function verifyPageChecksums(file: AsyncBuffer, rowGroup: RowGroup): Promise<void> {
  for (const { meta_data: column } of rowGroup.columns) {
    if (!column) continue;
    const start = Number(column.dictionary_page_offset || column.data_page_offset);
    const bytes = await file.slice(start, start + Number(column.total_compressed_size));
    const reader = { view: new DataView(bytes), offset: 0 };
    while (reader.offset < bytes.byteLength) {
      // PageHeader's compressed_page_size and crc, which is signed.
      const { field_3: pageBytes, field_4: expected } = deserializeTCompactProtocol(reader);
      if (typeof expected !== "number") break;
      if (crc32(new Uint8Array(bytes, reader.offset, pageBytes)) !== expected >>> 0) {
        throw new Error(`a page of column "${column.path_in_schema.join(".")}" fails its checksum`);
      }
      reader.offset += pageBytes;
    }
  }
}
