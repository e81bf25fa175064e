// A report on its way between threads. Cloning an object for each of hundreds of sequences would slow every step down.
import { v1 } from '../../../proto/contract.js';
import type { StepReport } from '../backend.js';

export interface PackedReport extends Omit<StepReport, 'updates'> {
  /** As gRPC encodes them, which leaves out no field of the contract. */
  updates: Uint8Array;
}

export function packReport(report: StepReport): PackedReport {
  // The copy leaves the encoder's shared pool behind.
  return { ...report, updates: new Uint8Array(v1.GenerateResponse.encode({ updates: report.updates }).finish()) };
}

export function unpackReport(report: PackedReport): StepReport {
  return { ...report, updates: v1.GenerateResponse.decode(report.updates).updates };
}
