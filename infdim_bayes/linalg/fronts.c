/* Multifrontal elimination without pivoting between fronts: its analysis, factors, solves and selected inverse.
 *
 * A front eliminates p consecutive pivots, which touch r later rows, its rest. Children come before parents.
 * The last front has no pivots: its rest is the rows that are not eliminated. Dense matrices are by columns.
 *
 * The factors are panels of p + r rows and p columns, with the pivot block already inverted, so that a solve
 * is one matrix product for each front. For the front [D, A12; A21, *] and W = -A21 D^-1:
 *
 *     symmetric, D = L L'    left = right = [L^-1; W]
 *     general                left = [D^-1; W],  right = [I; -(D^-1 A12)']
 *
 * On the way up, left takes the pivots' loads to y and to what the rest gains. On the way down, right' takes y
 * and the rest's solution to the pivots' solution. With left and right exchanged, that solves the transpose.
 */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* interface */
typedef struct {
    int32_t size, fronts;
    int32_t *starts, *columns; /* the matrix's pattern, which is symmetric */
    int32_t *order, *rank;     /* the row at each step of the elimination, and the reverse */
    int32_t *first, *children; /* of each front: its first step, and how many it has */
    int64_t *rest_at, *panel_at;
    int32_t *rest, *places;    /* as steps; and among the parent's rows */
} Plan;

void use_routines(void **routines);
void count_columns(Plan *plan, int32_t *parents, int32_t *counts, int32_t *work);
void merge_fronts(int32_t pivots, int32_t *parents, int32_t *counts, int32_t *tops, int32_t *widths,
                     double *zeros);
void list_rests(Plan *plan, int32_t *where, int32_t *stack);
int factor(Plan *plan, double *values, double *transposed, double *left, double *right, double *schur);
void to_steps(int32_t *sources, int64_t rows, int width, double *block, double *work);
void from_steps(int32_t *sources, int64_t rows, int width, double *block, double *work);
void solve_up(Plan *plan, double *left, int width, double *work, double *scratch);
void solve_down(Plan *plan, double *right, int width, double *work, double *scratch);
int sandwich_up(Plan *plan, double *left, double *mass, double *kept, double *schur);
int sandwich_down(Plan *plan, double *left, double *kept, double *inverse, double *sandwich, double *diagonal);
/* end of interface */

enum { DONE, BAD_PIVOT, NO_MEMORY };

static struct {
    void (*gemm)(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *, double *, double *,
                 int *);
    void (*gemv)(char *, int *, int *, double *, double *, int *, double *, int *, double *, double *, int *);
    void (*syrk)(char *, char *, int *, int *, double *, double *, int *, double *, double *, int *);
    void (*syr2k)(char *, char *, int *, int *, double *, double *, int *, double *, int *, double *, double *, int *);
    void (*trmm)(char *, char *, char *, char *, int *, int *, double *, double *, int *, double *, int *);
    void (*potrf)(char *, int *, double *, int *, int *);
    void (*trtri)(char *, char *, int *, double *, int *, int *);
    void (*getrf)(int *, int *, double *, int *, int *, int *);
    void (*getri)(int *, double *, int *, int *, double *, int *, int *);
} blas;

static double one = 1.0, zero = 0.0, minus_one = -1.0;

void use_routines(void **routines) { memcpy(&blas, routines, sizeof blas); }

/* c = alpha op(a) op(b) + beta c, where c is m by n and `ops` says "N" or "T" for each. */
static void product(char *ops, int m, int n, int k, double alpha, double *a, int lda, double *b, int ldb, double beta,
                    double *c, int ldc) {
    if (m && n && k) blas.gemm(ops, ops + 1, &m, &n, &k, &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
}

typedef struct {
    int p, r, m, first;
    int32_t *rest, *places;
    int64_t at;
} Front;

static Front front(Plan *plan, int f) {
    int p = plan->first[f + 1] - plan->first[f], r = plan->rest_at[f + 1] - plan->rest_at[f];
    int64_t at = plan->rest_at[f];
    return (Front){p, r, p + r, plan->first[f], plan->rest + at, plan->places + at, plan->panel_at[f]};
}

/* The elimination tree (Liu), and the entries below the diagonal in each column of the factor. */
void count_columns(Plan *plan, int32_t *parents, int32_t *counts, int32_t *work) {
    for (int pass = 0; pass < 2; pass++)
        for (int step = 0; step < plan->size; step++) {
            int row = plan->order[step];
            work[step] = pass ? step : -1;
            if (!pass) parents[step] = -1, counts[step] = 0;
            for (int e = plan->starts[row]; e < plan->starts[row + 1]; e++) {
                int node = plan->rank[plan->columns[e]];
                while (!pass && node >= 0 && node < step) {
                    int above = work[node];
                    work[node] = step;
                    if (above < 0) parents[node] = step;
                    node = above;
                }
                for (; pass && node < step && work[node] != step; node = parents[node])
                    work[node] = step, counts[node]++;
            }
        }
}

/* Gives each pivot the last pivot of its front. A front joins its parent where that stores few zeros. */
void merge_fronts(int32_t pivots, int32_t *parents, int32_t *counts, int32_t *tops, int32_t *widths,
                     double *zeros) {
    for (int j = 0; j < pivots; j++) tops[j] = j, widths[j] = 1, zeros[j] = 0;
    for (int j = 0; j < pivots; j++) {
        int up = parents[j];
        if (up < 0 || up >= pivots) continue;
        double width = widths[j] + widths[up], added = (double)widths[j] * (widths[up] + counts[up] - counts[j]);
        double share = (zeros[j] + zeros[up] + added) / (width * ((width + 1) / 2 + counts[up]));
        if (added == 0 || share < (width <= 8 ? 0.6 : width <= 16 ? 0.35 : width <= 48 ? 0.1 : 0.02))
            tops[j] = up, widths[up] = width, zeros[up] += zeros[j] + added;
    }
    for (int j = pivots - 1; j >= 0; j--) tops[j] = tops[tops[j]];
}

static int ascending(const void *a, const void *b) { return *(int32_t *)a - *(int32_t *)b; }

static void locate(Front f, int32_t *where) {
    for (int i = 0; i < f.p; i++) where[f.first + i] = i;
    for (int i = 0; i < f.r; i++) where[f.rest[i]] = f.p + i;
}

/* Fills `rest` and `places`. `where` has two numbers for each row, and comes in as -1. */
void list_rests(Plan *plan, int32_t *where, int32_t *stack) {
    int32_t *seen = where + plan->size;
    for (int id = 0, depth = 0; id < plan->fronts; id++) {
        Front f = front(plan, id);
        int end = f.first + f.p, count = 0;
        depth -= plan->children[id];
#define MEET(step) if ((step) >= end && seen[step] != id) seen[step] = id, f.rest[count++] = (step)
        for (int step = end; !f.p && step < plan->size; step++) MEET(step);
        for (int step = f.first; step < end; step++)
            for (int row = plan->order[step], e = plan->starts[row]; e < plan->starts[row + 1]; e++)
                MEET(plan->rank[plan->columns[e]]);
        for (int c = 0; c < plan->children[id]; c++) {
            Front child = front(plan, stack[depth + c]);
            for (int i = 0; i < child.r; i++) MEET(child.rest[i]);
        }
        qsort(f.rest, count, sizeof *f.rest, ascending);
        locate(f, where);
        for (int c = 0; c < plan->children[id]; c++) {
            Front child = front(plan, stack[depth + c]);
            for (int i = 0; i < child.r; i++) child.places[i] = where[child.rest[i]];
        }
        stack[depth++] = id;
    }
}

/* The squares on their rests that wait for their parents, or for their own turn. */
typedef struct {
    int depth, *ids, *where;
    double **squares;
} Stack;

static Stack new_stack(Plan *plan) {
    return (Stack){0, malloc(plan->fronts * sizeof(int)), malloc((plan->size + 1) * sizeof(int)),
                   malloc(plan->fronts * sizeof(double *))};
}

static double *doubles(int64_t count) { return malloc((count + 1) * sizeof(double)); }

static void push(Stack *stack, int id, double *square) {
    stack->ids[stack->depth] = id;
    stack->squares[stack->depth++] = square;
}

static int finish(Stack *stack, int status) {
    while (stack->depth) free(stack->squares[--stack->depth]);
    free(stack->ids), free(stack->where), free(stack->squares);
    return status;
}

/* The front's first p columns, from the matrix and the children. With `transpose`, from the children's rows. */
static void fill_panel(Plan *plan, int id, Stack *stack, double *values, double *panel, int lower, int transpose) {
    Front f = front(plan, id);
    memset(panel, 0, sizeof(double) * f.m * f.p);
    locate(f, stack->where);
    for (int j = 0; j < f.p; j++)
        for (int row = plan->order[f.first + j], e = plan->starts[row]; e < plan->starts[row + 1]; e++) {
            int step = plan->rank[plan->columns[e]];
            if (step >= f.first + lower * j) panel[stack->where[step] + (int64_t)j * f.m] = values[e];
        }
    for (int c = stack->depth - plan->children[id]; c < stack->depth; c++) {
        Front child = front(plan, stack->ids[c]);
        int64_t down = transpose ? child.r : 1, across = transpose ? 1 : child.r;
        for (int j = 0; j < child.r && child.places[j] < f.p; j++) {
            double *to = panel + (int64_t)child.places[j] * f.m, *from = stack->squares[c] + j * across;
            for (int i = lower * j; i < child.r; i++) to[child.places[i]] += from[i * down];
        }
    }
}

/* Adds what is left of the children's squares to this front's, which takes their place. */
static void hand_up(Plan *plan, int id, Stack *stack, double *square, int lower) {
    Front f = front(plan, id);
    for (int c = 0; c < plan->children[id]; c++) {
        Front child = front(plan, stack->ids[--stack->depth]);
        int begin = 0;
        while (begin < child.r && child.places[begin] < f.p) begin++;
        for (int j = begin; j < child.r; j++) {
            double *to = square + (int64_t)(child.places[j] - f.p) * f.r;
            double *from = stack->squares[stack->depth] + (int64_t)j * child.r;
            for (int i = lower ? j : begin; i < child.r; i++) to[child.places[i] - f.p] += from[i];
        }
        free(stack->squares[stack->depth]);
    }
    if (f.p) push(stack, id, square);
}

static void copy(int rows, int columns, double *from, int64_t from_stride, double *to, int64_t to_stride) {
    for (int j = 0; j < columns; j++) memcpy(to + j * to_stride, from + j * from_stride, rows * sizeof(double));
}

static int eliminate_symmetric(Front f, double *left, double *square) {
    int info;
    blas.potrf("L", &f.p, left, &f.m, &info);
    if (info) return BAD_PIVOT;
    blas.trtri("L", "N", &f.p, left, &f.m, &info);
    if (f.r) {
        blas.trmm("R", "L", "T", "N", &f.r, &f.p, &one, left, &f.m, left + f.p, &f.m);
        blas.syrk("L", "N", &f.r, &f.p, &minus_one, left + f.p, &f.m, &zero, square, &f.r);
        blas.trmm("R", "L", "N", "N", &f.r, &f.p, &minus_one, left, &f.m, left + f.p, &f.m);
    }
    return DONE;
}

static int eliminate_general(Front f, double *left, double *right, double *square, int *swaps) {
    int info, room = 64 * f.p;
    double *old = doubles((int64_t)f.r * f.p + room);
    if (!old) return NO_MEMORY;
    blas.getrf(&f.p, &f.p, left, &f.m, swaps, &info);
    if (!info) {
        blas.getri(&f.p, left, &f.m, swaps, old, &room, &info);
        copy(f.r, f.p, left + f.p, f.m, old, f.r);
        product("NN", f.r, f.p, f.p, -1, old, f.r, left, f.m, 0, left + f.p, f.m);
        product("NT", f.r, f.r, f.p, 1, left + f.p, f.m, right + f.p, f.m, 0, square, f.r);
        copy(f.r, f.p, right + f.p, f.m, old, f.r);
        product("NT", f.r, f.p, f.p, -1, old, f.r, left, f.m, 0, right + f.p, f.m);
        for (int j = 0; j < f.p; j++)
            for (int i = 0; i < f.p; i++) right[i + (int64_t)j * f.m] = i == j;
    }
    free(old);
    return info ? BAD_PIVOT : DONE;
}

/* `transposed` has the transpose's values, or is NULL for a symmetric matrix, of whose `schur` the lower half
 * is written. That gains what the elimination adds to the rows that are not eliminated. */
int factor(Plan *plan, double *values, double *transposed, double *left, double *right, double *schur) {
    Stack stack = new_stack(plan);
    if (!(stack.ids && stack.where && stack.squares)) return finish(&stack, NO_MEMORY);
    for (int id = 0; id < plan->fronts - 1; id++) {
        Front f = front(plan, id);
        double *square = doubles((int64_t)f.r * f.r);
        if (!square) return finish(&stack, NO_MEMORY);
        fill_panel(plan, id, &stack, transposed ? transposed : values, left + f.at, !transposed, 0);
        if (transposed) fill_panel(plan, id, &stack, values, right + f.at, 0, 1);
        int status = transposed ? eliminate_general(f, left + f.at, right + f.at, square, stack.where)
                                : eliminate_symmetric(f, left + f.at, square);
        hand_up(plan, id, &stack, square, !transposed);
        if (status) return finish(&stack, status);
    }
    hand_up(plan, plan->fronts - 1, &stack, schur, !transposed);
    return finish(&stack, DONE);
}

/* `work` has the `width` numbers of each step side by side. `sources` are the steps of the block's rows. */
void to_steps(int32_t *sources, int64_t rows, int width, double *block, double *work) {
    for (int64_t tile = 0; tile < rows; tile += 64)
        for (int j = 0; j < width; j++)
            for (int64_t i = tile; i < rows && i < tile + 64; i++)
                work[(int64_t)sources[i] * width + j] = block[i + j * rows];
}

void from_steps(int32_t *sources, int64_t rows, int width, double *block, double *work) {
    for (int64_t tile = 0; tile < rows; tile += 64)
        for (int j = 0; j < width; j++)
            for (int64_t i = tile; i < rows && i < tile + 64; i++)
                block[i + j * rows] = work[(int64_t)sources[i] * width + j];
}

/* A front whose loads are zero is passed over, as nearly all are for point sensors. */
void solve_up(Plan *plan, double *left, int width, double *work, double *restrict scratch) {
    for (int id = 0, unit = 1; id < plan->fronts - 1; id++) {
        Front f = front(plan, id);
        double *pivots = work + (int64_t)f.first * width;
        int count = f.p * width, zeros = 0;
        while (zeros < count && pivots[zeros] == 0) zeros++;
        if (zeros == count) continue;
        if (width == 1) blas.gemv("N", &f.m, &f.p, &one, left + f.at, &f.m, pivots, &unit, &zero, scratch, &unit);
        else product("NT", width, f.m, f.p, 1, pivots, width, left + f.at, f.m, 0, scratch, width);
        memcpy(pivots, scratch, count * sizeof(double));
        if (width == 1) for (int i = 0; i < f.r; i++) work[f.rest[i]] += scratch[f.p + i];
        else for (int i = 0; i < f.r; i++) {
            double *to = work + (int64_t)f.rest[i] * width, *from = scratch + count + i * width;
            for (int j = 0; j < width; j++) to[j] += from[j];
        }
    }
}

void solve_down(Plan *plan, double *right, int width, double *work, double *restrict scratch) {
    for (int id = plan->fronts - 2, unit = 1; id >= 0; id--) {
        Front f = front(plan, id);
        double *pivots = work + (int64_t)f.first * width;
        memcpy(scratch, pivots, f.p * width * sizeof(double));
        if (width == 1) {
            for (int i = 0; i < f.r; i++) scratch[f.p + i] = work[f.rest[i]];
            blas.gemv("T", &f.m, &f.p, &one, right + f.at, &f.m, scratch, &unit, &zero, pivots, &unit);
            continue;
        }
        for (int i = 0; i < f.r; i++)
            memcpy(scratch + (f.p + i) * width, work + (int64_t)f.rest[i] * width, width * sizeof(double));
        product("NN", width, f.p, f.m, 1, scratch, width, right + f.at, f.m, 0, pivots, width);
    }
}

/* A^-1 M A^-1 is minus the derivative of (A + t M)^-1 at t = 0. The way up is the elimination's derivative.
 * For the front [M11, *; M21, *] of that, it keeps [D^-1 M11 D^-1; (M21 + W M11) D^-1]. */
int sandwich_up(Plan *plan, double *left, double *mass, double *kept, double *schur) {
    Stack stack = new_stack(plan);
    if (!(stack.ids && stack.where && stack.squares)) return finish(&stack, NO_MEMORY);
    for (int id = 0; id < plan->fronts - 1; id++) {
        Front f = front(plan, id);
        double *square = doubles((int64_t)f.r * f.r), *root = left + f.at, *w = root + f.p, *top = kept + f.at;
        if (!square) return finish(&stack, NO_MEMORY);
        fill_panel(plan, id, &stack, mass, top, 1, 0);
        for (int64_t j = 0; j < f.p; j++)
            for (int64_t i = 0; i < j; i++) top[i + j * f.m] = top[j + i * f.m];
        product("NN", f.r, f.p, f.p, 0.5, w, f.m, top, f.m, 1, top + f.p, f.m);
        if (f.r) blas.syr2k("L", "N", &f.r, &f.p, &one, w, &f.m, top + f.p, &f.m, &zero, square, &f.r);
        product("NN", f.r, f.p, f.p, 0.5, w, f.m, top, f.m, 1, top + f.p, f.m);
        blas.trmm("R", "L", "T", "N", &f.m, &f.p, &one, root, &f.m, top, &f.m);
        blas.trmm("R", "L", "N", "N", &f.m, &f.p, &one, root, &f.m, top, &f.m);
        blas.trmm("L", "L", "N", "N", &f.p, &f.p, &one, root, &f.m, top, &f.m);
        blas.trmm("L", "L", "T", "N", &f.p, &f.p, &one, root, &f.m, top, &f.m);
        hand_up(plan, id, &stack, square, 1);
    }
    hand_up(plan, plan->fronts - 1, &stack, schur, 1);
    return finish(&stack, DONE);
}

/* A child's square of a symmetric matrix on its parent's rows, which is given as a panel and a square. */
static void hand_down(Front f, double *panel, double *square, Front child, double *out) {
    for (int64_t j = 0; j < child.r; j++) {
        int64_t place = child.places[j];
        double *from = place < f.p ? panel + place * f.m : square + (place - f.p) * f.r;
        for (int64_t i = j, skip = place < f.p ? 0 : f.p; i < child.r; i++)
            out[i + j * child.r] = out[j + i * child.r] = from[child.places[i] - skip];
    }
}

/* Takahashi's recurrence for Z = A^-1, with its derivative for C = A^-1 M A^-1, from both on the last front:
 *
 *     Z21 = Z22 W,  Z11 = D^-1 + W' Z21,  C21 = C22 W + Z22 H,  C11 = G + W' C21 + H' Z21,
 *
 * where [G; H] was kept. `diagonal` gets that of C, by steps. */
int sandwich_down(Plan *plan, double *left, double *kept, double *inverse, double *sandwich, double *diagonal) {
    Stack stack = new_stack(plan);
    int *sizes = malloc(plan->fronts * sizeof(int)), status = DONE; /* of the subtrees */
    if (!(sizes && stack.ids && stack.where && stack.squares)) return free(sizes), finish(&stack, NO_MEMORY);
    for (int id = 0; id < plan->fronts; id++) {
        sizes[id] = 1;
        for (int c = 0; c < plan->children[id]; c++) sizes[id] += sizes[id - sizes[id]];
    }
    for (int id = plan->fronts - 1; id >= 0 && !status; id--) {
        Front f = front(plan, id);
        int64_t area = (int64_t)f.m * f.p;
        double *own = f.p ? stack.squares[--stack.depth] : NULL, *z = doubles(2 * area), *c = z + area;
        double *z22 = own ? own : inverse, *c22 = own ? own + (int64_t)f.r * f.r : sandwich;
        double *root = left + f.at, *w = root + f.p, *h = kept + f.at + f.p;
        if (!z) status = NO_MEMORY;
        else if (f.p) {
            product("NN", f.r, f.p, f.r, 1, z22, f.r, w, f.m, 0, z + f.p, f.m);
            product("NN", f.r, f.p, f.r, 1, c22, f.r, w, f.m, 0, c + f.p, f.m);
            product("NN", f.r, f.p, f.r, 1, z22, f.r, h, f.m, 1, c + f.p, f.m);
            product("TN", f.p, f.p, f.p, 1, root, f.m, root, f.m, 0, z, f.m);
            product("TN", f.p, f.p, f.r, 1, w, f.m, z + f.p, f.m, 1, z, f.m);
            copy(f.p, f.p, kept + f.at, f.m, c, f.m);
            product("TN", f.p, f.p, f.r, 1, w, f.m, c + f.p, f.m, 1, c, f.m);
            product("TN", f.p, f.p, f.r, 1, h, f.m, z + f.p, f.m, 1, c, f.m);
            for (int64_t j = 0; j < f.p; j++) diagonal[f.first + j] = c[j + j * f.m];
        }
        int count = status ? 0 : plan->children[id];
        for (int k = 1, child = id - 1; k <= count; k++, child -= sizes[child]) {
            Front below = front(plan, child);
            double *pair = stack.squares[stack.depth + count - k] = doubles(2 * (int64_t)below.r * below.r);
            if (!pair) status = NO_MEMORY;
            else hand_down(f, z, z22, below, pair), hand_down(f, c, c22, below, pair + (int64_t)below.r * below.r);
        }
        stack.depth += count;
        free(own), free(z);
    }
    free(sizes);
    return finish(&stack, status);
}
