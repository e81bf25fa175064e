import { randomUUID } from 'node:crypto';

/** 32 random hex digits. */
export const randomId = () => randomUUID().replaceAll('-', '');
