// Matrix products: result(i, j) = the sum over k of a(i, k) * b(j, k).
//
// A product goes, a block at a time, to a buffer in cache, where its epilogue reads it. tiling.py chooses each
// Plan. That is data, so the loops here are compiled once for all the products of every step.
#pragma once
#include "packing.h"

namespace nnf {

// Tiles of mr by nr sums, in blocks of mc by nc, advance kc depths at a time. A block is worked through in bands
// of mb rows.
template <class T> struct Plan {
  Word lanes;  // the depths in a vector
  Word depth, mr, nr, mb, mc, nc, kc;
  Word room;                                 // the depths that a packed panel has room for
  Word strip;                                // the rows in a panel of `a`, a multiple of mr
  Word a_step, b_step;                       // as in a Tile
  Pointer<Packer<T>> pack_a, pack_b;         // null for an operand that is read in place
  Word prefetch_a, upwards;                  // `upwards` takes the blocks of rows from the last
  Sequence<Pointer<const Tiler<T>>> tilers;  // one for each size of tile that occurs, the commonest first

  INLINE void run(const Tile<T>& tile, int rows, int columns, Wanted& wanted) const {
    auto* tiler = tilers.begin();
    while ((*tiler)->rows != rows || (*tiler)->columns != columns) tiler++;
    (*tiler)->run(tile, wanted);
  }
};

// A closure that is first told which product is meant: by the table, the loop's iteration and the batch.
template <class Result, class... Arguments> using OfProduct = Closure<Result, Table, i64, i64, Arguments...>;
using Locator = OfProduct<void*>;  // gives the first element of a matrix

// One operand of each product.
struct Batch {
  Locator start;
  Axis outer, depth;
  Word prefetched;  // how many there are, if each is worth prefetching during the product before it
};

struct Part {
  Range batch, rows, columns;
};

enum class Along : Word { NOTHING, BATCH, ROWS, COLUMNS, DEPTHS };

// Stops a product early along one axis.
struct Limit {
  Along axis;
  Closure<Share, Table> share;
  Word extent, unit;     // the axis is cut only at multiples of `unit`, for which there are tiles
  Word only_adds_terms;  // whether the kernel changes nothing if there are none

  INLINE Range operator()(Along asked, Range whole, Table table) const {
    if (asked != axis) return whole;
    const Share left = share(table);
    return {left.scaled(whole.start, unit, extent), left.scaled(whole.end, unit, extent)};
  }
};

// A batch of products: all the data of a kernel.
template <class T> struct Matmul {
  Plan<T> plan;
  Batch a, b;
  Pointer<const Part> parts;
  Word shares_b;  // whether the panels of `b` serve every part
  Limit limit;
  Locator result;  // unless null, tiles store their sums there, and there is no epilogue
  Word result_row;
  // Before a band's last pass, this adds the cache lines that its epilogue will touch. It may be null.
  OfProduct<void, Wanted&, Range, Range> foresee;
  // This gets each finished band: its sums, in rows of plan.nc elements, and its rows and columns.
  OfProduct<void, const Sum<T>*, Range, Range> epilogue;
};

// Some rows and columns of one product.
template <class T> struct Product {
  const Matmul<T>& matmul;
  Table table;
  i64 t, number;  // the iteration, and which of the batch it is
  Range rows, columns, depths;
  void* scratch;
  bool b_is_packed;  // whether `scratch` still holds the panels of `b` from the product before
  Operand<T> a = operand(matmul.a), b = operand(matmul.b);
  const T *next_a = next(matmul.a), *next_b = next(matmul.b);  // null unless they are worth prefetching
  Sum<T>* result = (Sum<T>*)locate(matmul.result);

  INLINE void* locate(Locator start) const { return start ? start(table, t, number) : nullptr; }
  INLINE Operand<T> operand(const Batch& x) const { return {(T*)x.start(table, t, number), x.outer, x.depth}; }
  INLINE const T* next(const Batch& x) const {
    return number + 1 < x.prefetched ? (T*)x.start(table, t, number + 1) : nullptr;
  }
  INLINE void foresee(Wanted& wanted, Range rows, Range columns) const {
    if (matmul.foresee) matmul.foresee(table, t, number, wanted, rows, columns);
  }
  INLINE void epilogue(const Sum<T>* sums, Range rows, Range columns) const {
    matmul.epilogue(table, t, number, sums, rows, columns);
  }
};

// The function of a Kernel. `Method` is one of the two classes below.
template <class T, class Method>
void multiply(const Word* data, Table table, i64 t, int part, bool first, void* scratch) {
  const Matmul<T>& matmul = *(const Matmul<T>*)data;
  const Part own = matmul.parts[part];
  const Limit& limit = matmul.limit;
  const Range batch = limit(Along::BATCH, own.batch, table), rows = limit(Along::ROWS, own.rows, table);
  const Range columns = limit(Along::COLUMNS, own.columns, table);
  const Range depths = limit(Along::DEPTHS, {0, matmul.plan.depth}, table);
  if (!rows.size() || !columns.size() || (!depths.size() && limit.only_adds_terms)) return;
  // An earlier part with no rows has packed nothing.
  const bool b_is_packed = matmul.shares_b && !first && limit.axis != Along::ROWS;
  for (i64 b = batch.start; b < batch.end; b++)
    Method::multiply({matmul, table, t, b, rows, columns, depths, scratch, b_is_packed});
}

// The piece of `whole` that begins at `start`.
INLINE Range piece(Range whole, i64 start, i64 size) { return {start, least(start + size, whole.end)}; }

// Computes a Product whose vectors run along its columns.
template <class T> class ByTiles {
 public:
  NOINLINE static void multiply(const Product<T>& product) { ByTiles(product).all_blocks(); }

 private:
  const Product<T>& product;
  const Plan<T>& plan;
  T *panels, *strips;  // a block of `b`, and a band of `a`
  Sum<T>* block;
  i64* depths;  // in place of that band: the offsets of an operand's terms in this pass, if they are irregular
  Range first_pass;
  Tile<T> tile;
  Wanted wanted;

  INLINE explicit ByTiles(const Product<T>& product) : product(product), plan(product.matmul.plan) {
    panels = (T*)product.scratch;
    block = (Sum<T>*)(panels + (plan.pack_b ? plan.room * plan.nc : 0));
    strips = (T*)(block + plan.mc * plan.nc);
    depths = (i64*)strips;
    first_pass = piece(product.depths, 0, plan.kc);
    const u64 a_row = plan.pack_a ? PER_TERM<T> : product.a.outer.stride;
    for (int r = 0; r < TALLEST_TILE; r++) tile.rows[r] = r * a_row;
    tile.depths = depths;
    tile.a_step = plan.a_step;
    tile.b_step = plan.b_step;
    tile.b_next = plan.nr * (plan.pack_b ? plan.room : PER_TERM<T>);
    tile.out_row = product.result ? product.matmul.result_row : plan.nc;
  }

  INLINE void all_blocks() {
    const Range rows = product.rows, columns = product.columns;
    const i64 last_block = plan.upwards ? (rows.size() - 1) / plan.mc * plan.mc : 0;  // its first row
    // Then what the first block of rows prepares serves the others too.
    const bool is_one_pass = product.depths.end <= plan.kc;
    for (i64 j = columns.start; j < columns.end; j += plan.nc) {
      for (i64 done = 0; done < rows.size(); done += plan.mc) {
        const Range down = piece(rows, rows.start + (plan.upwards ? last_block - done : done), plan.mc);
        const Range across = piece(columns, j, plan.nc);
        for (Range pass = first_pass, next;; pass = next) {  // even with no depths, something must set the sums
          next = piece(product.depths, pass.end, plan.kc);
          if (!is_one_pass || done == 0) prepare(across, pass, is_one_pass && product.b_is_packed);
          all_bands(down, across, pass, next);
          if (!next.size()) break;
        }
      }
    }
  }

  INLINE void prepare(Range columns, Range pass, bool b_is_packed) {
    if (plan.pack_b && !b_is_packed) plan.pack_b(product.b, columns, pass, panels, plan.room, plan.nr);
    if (tile.a_step != IRREGULAR && tile.b_step != IRREGULAR) return;
    const Axis& depth = (tile.a_step == IRREGULAR ? product.a : product.b).depth;
    for (i64 k = 0; k < pass.size(); k += PER_TERM<T>) depths[k / PER_TERM<T>] = depth(pass.start + k);
  }

  INLINE void all_bands(Range rows, Range columns, Range pass, Range next_pass) {
    const bool is_last_pass = !next_pass.size();
    for (i64 i = rows.start; i < rows.end; i += plan.mb) {
      const Range band = piece(rows, i, plan.mb);
      if (plan.pack_a) plan.pack_a(product.a, band, pass, strips, plan.room, plan.strip);
      wanted.count = wanted.asked = 0;
      if (product.result) product.foresee(wanted, piece(product.rows, band.end, plan.mb), columns);
      else if (is_last_pass) product.foresee(wanted, band, columns);
      if (plan.prefetch_a) {  // the next band: of this pass, of the next, or of the next block
        if (band.end < rows.end) want_band(band.end, pass);
        else if (!is_last_pass) want_band(rows.start, next_pass);
        else want_band(plan.upwards ? rows.start - plan.mc : rows.end, first_pass);
      }
      want_next_product(band, columns, pass);
      Sum<T>* const sums = block + (i - rows.start) * plan.nc;
      all_tiles(product.result ? product.result + i * tile.out_row + columns.start : sums, band, columns, pass);
      if (is_last_pass && !product.result) product.epilogue(sums, band, columns);
    }
  }

  // The band of `a` that starts at row `first`, if the product has that.
  INLINE void want_band(i64 first, Range pass) {
    if (first >= product.rows.start && first < product.rows.end)
      want(wanted, product.a, product.a.data, piece(product.rows, first, plan.mb), pass);
  }

  // Each band asks for its share of the next product's operands.
  INLINE void want_next_product(Range band, Range columns, Range pass) {
    const Operand<T> &a = product.a, &b = product.b;
    if (product.next_a && columns.start == product.columns.start) want(wanted, a, product.next_a, band, pass);
    if (!product.next_b) return;
    const auto share = [&, rows = product.rows](Range x) {
      const auto cut = [&](i64 row) { return x.start + (row - rows.start) * x.size() / rows.size(); };
      return Range{cut(band.start), cut(band.end)};
    };
    if (b.outer.stride == 1) want(wanted, b, product.next_b, columns, share(pass));
    else want(wanted, b, product.next_b, share(columns), pass);
  }

  // Adds the terms of one pass to the sums of a band.
  NOINLINE void all_tiles(Sum<T>* sums, Range band, Range columns, Range pass) {
    const Operand<T> &a = product.a, &b = product.b;
    const T* const start_of_a = a.data + (tile.a_step == IRREGULAR ? 0 : a.depth(pass.start));
    const T* const start_of_b = plan.pack_b ? panels : b.data + (tile.b_step == IRREGULAR ? 0 : b.depth(pass.start));
    const bool go_together = plan.pack_b || !b.outer.offset;
    const int whole_tiles = go_together ? int(columns.size()) / int(plan.nr) : 1;  // in one call
    tile.count = (pass.size() + PER_TERM<T> - 1) / PER_TERM<T>;
    tile.accumulate = pass.start != first_pass.start;
    for (i64 i = band.start; i < band.end; i += plan.mr, sums += plan.mr * tile.out_row) {
      const int height = least(plan.mr, band.end - i);
      if (plan.pack_a) {
        const u32 row = i - band.start, within = row % u32(plan.strip);
        tile.a = strips + (row - within) * plan.room + within * PER_TERM<T>;
      } else if (a.outer.stride != IRREGULAR) {
        tile.a = start_of_a + a.outer(i);
      } else {
        tile.a = start_of_a;
        for (int r = 0; r < height; r++) tile.rows[r] = a.outer(i + r);
      }
      for (i64 j = columns.start; j < columns.end; j += tile.across * plan.nr) {
        const int width = least(plan.nr, columns.end - j);
        tile.across = width == plan.nr ? whole_tiles : 1;
        tile.b = start_of_b + (plan.pack_b ? (j - columns.start) * plan.room : b.outer(j));
        tile.out = sums + (j - columns.start);
        if (tile.count) plan.run(tile, height, width, wanted);
        else clear(height, tile.across * width);
      }
    }
  }

  INLINE void clear(int height, int width) {
    for (int r = 0; r < height; r++) __builtin_memset(tile.out + r * tile.out_row, 0, width * sizeof(Sum<T>));
  }
};

// Computes a Product whose operands are both contiguous in depth. With few rows, this saves packing.
template <class T> struct ByDots {
  NOINLINE static void multiply(const Product<T>& product) {
    const Plan<T>& plan = product.matmul.plan;
    Sum<T>* const block = (Sum<T>*)product.scratch;
    Tile<T> tile;
    Wanted unused;
    tile.out_row = plan.nc;
    for (i64 ic = product.rows.start; ic < product.rows.end; ic += plan.mc) {
      for (i64 jc = product.columns.start; jc < product.columns.end; jc += plan.nc) {
        const Range rows = piece(product.rows, ic, plan.mc), columns = piece(product.columns, jc, plan.nc);
        for (i64 j = jc; j < columns.end; j += plan.nr) {
          tile.b = product.b.data + product.b.outer(j);
          for (i64 i = ic; i < rows.end; i += plan.mr) {
            tile.a = product.a.data + product.a.outer(i);
            tile.out = block + (i - ic) * plan.nc + (j - jc);
            plan.run(tile, least(plan.mr, rows.end - i), least(plan.nr, columns.end - j), unused);
          }
        }
        product.epilogue(block, rows, columns);
      }
    }
  }
};

}  // namespace nnf
