/* Instructions in which a warp's lanes exchange values. */

#define SHUFFLE(name, source) \
    INSTRUCTION(name) { \
        Register results; \
        need_every_lane(warp); \
        EACH_LANE results[lane] = OPERAND(1)[(source) % LANES]; \
        set(warp, OPERAND(0), results); \
    }
SHUFFLE(shfl_bfly_u32, lane ^ OPERAND(2)[lane])
SHUFFLE(shfl_idx_u32, OPERAND(2)[lane])

INSTRUCTION(redux_max_s32) {
    int32_t most = INT32_MIN;
    need_every_lane(warp);
    EACH_LANE most = s32(OPERAND(1)[lane]) > most ? s32(OPERAND(1)[lane]) : most;
    EACH_LANE OPERAND(0)[lane] = most;
}

/* One register holds an 8x8 matrix of 16-bit numbers: lane l has two neighbours in row l / 4.
   In ldmatrix and stmatrix, lane 8m + r gives the address of row r of matrix m. */

static inline void load_matrices(Warp *warp, const Instruction *instruction, int is_transposed) {
    int count = instruction->count - 1;
    uint16_t rows[LANES][8];
    need_every_lane(warp);
    for (int row = 0; row < 8 * count; row++)
        memcpy(rows[row], read_shared(warp, OPERAND(count)[row] + instruction->offsets[0], 16), 16);
    for (int matrix = 0; matrix < count; matrix++) {
        uint16_t (*own)[8] = rows + 8 * matrix;
        EACH_LANE {
            int row = lane / 4, column = lane % 4 * 2;
            OPERAND(matrix)[lane] = is_transposed ? own[column][row] | (Bits)own[column + 1][row] << 16
                                                  : own[row][column] | (Bits)own[row][column + 1] << 16;
        }
    }
}

static inline void store_matrices(Warp *warp, const Instruction *instruction, int is_transposed) {
    need_every_lane(warp);
    for (int row = 0; row < 8 * (instruction->count - 1); row++) {
        uint16_t values[8];
        for (int column = 0; column < 8; column++) {
            int place = is_transposed ? column * 8 + row % 8 : row % 8 * 8 + column;
            values[column] = OPERAND(1 + row / 8)[place / 2] >> place % 2 * 16;
        }
        STORE_IN_SHARED(warp, OPERAND(0)[row] + instruction->offsets[0], (uint8_t *)values, 16);
    }
}

INSTRUCTION(ldmatrix_m8n8_shared_u16) { load_matrices(warp, instruction, 0); }
INSTRUCTION(ldmatrix_m8n8_trans_shared_u16) { load_matrices(warp, instruction, 1); }
INSTRUCTION(stmatrix_m8n8_shared_u16) { store_matrices(warp, instruction, 0); }
INSTRUCTION(stmatrix_m8n8_trans_shared_u16) { store_matrices(warp, instruction, 1); }

/* D = A B + C. The operands are D's four registers, A's four, B's two and C's four. */
#define MATRIX_PRODUCT(T) \
    INSTRUCTION(mma_m16n8k16_row_col_f32_##T##_##T##_f32) { \
        float a[4][8 * 8], b[16][8], d[16][8]; \
        need_every_lane(warp); \
        for (int part = 0; part < 4; part++) EACH_LANE { \
            a[part][2 * lane] = T(OPERAND(4 + part)[lane]); \
            a[part][2 * lane + 1] = T(OPERAND(4 + part)[lane] >> 16); \
            d[part / 2 * 8 + lane / 4][lane % 4 * 2 + part % 2] = f32(OPERAND(10 + part)[lane]); \
        } \
        for (int part = 0; part < 4; part++) EACH_LANE \
            b[part / 2 * 8 + lane % 4 * 2 + part % 2][lane / 4] = T(OPERAND(8 + part / 2)[lane] >> part % 2 * 16); \
        for (int k = 0; k < 16; k++) \
            for (int row = 0; row < 16; row++) \
                for (int column = 0; column < 8; column++) \
                    d[row][column] += a[k / 8 * 2 + row / 8][row % 8 * 8 + k % 8] * b[k][column]; \
        for (int part = 0; part < 4; part++) EACH_LANE \
            OPERAND(part)[lane] = from_f32(d[part / 2 * 8 + lane / 4][lane % 4 * 2 + part % 2]); \
    }
MATRIX_PRODUCT(f16) MATRIX_PRODUCT(bf16)
