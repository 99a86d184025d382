/* Elements of a type that a constant names. The numbers are those of `enum dtype`, which plans store. */
enum {
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    TYPE_F64,
    TYPE_I64,
    TYPE_I32,
    TYPE_I16,
    TYPE_I8,
    TYPE_U8,
    TYPE_BOOL,
    TYPE_E4M3,
    TYPE_E5M2,
    TYPE_I4,
    TYPE_U4
};

DEVICE float read_float(const void *tensor, int type, int at)
{
    return type == TYPE_F32    ? ((const float *)tensor)[at]
           : type == TYPE_F16  ? from_f16(((const f16 *)tensor)[at])
           : type == TYPE_BF16 ? from_bf16(((const bf16 *)tensor)[at])
                               : (float)((const double *)tensor)[at];
}

DEVICE i64 read_integer(const void *tensor, int type, int at)
{
    return type == TYPE_I64   ? ((const i64 *)tensor)[at]
           : type == TYPE_I32 ? ((const int *)tensor)[at]
           : type == TYPE_I16 ? ((const short *)tensor)[at]
           : type == TYPE_I8  ? ((const signed char *)tensor)[at]
                              : ((const unsigned char *)tensor)[at];
}

DEVICE int lesser(int a, int b)
{
    return a < b ? a : b;
}

DEVICE int greater(int a, int b)
{
    return a > b ? a : b;
}
